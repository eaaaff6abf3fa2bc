//! `--stop-wait`.

use fleetcap_tests::real::*;
use rustix::process::Signal;

use crate::{FLEETCAP, SteadyLoad};

const WAITS: &str = "no quorum without this node";

async fn start(wait: &str) -> Fleet {
    let mut cluster = Cluster::plan(FLEETCAP.as_ref(), 3).unwrap();
    cluster.nodes.iter_mut().for_each(|node| node.flags = vec![format!("--stop-wait={wait}")]);
    let fleet = Fleet::around(FLEETCAP, cluster).await;
    fleet.set_cap(50).await;
    fleet
}

#[tokio::test]
async fn nodes_that_are_all_told_to_stop_take_turns() {
    let mut fleet = start("1h").await;
    let load = SteadyLoad::start(&fleet, fleet.embed("steady").await.1).await;
    fleet.cluster.nodes.iter().for_each(|node| node.process.as_ref().unwrap().signal(Signal::TERM));
    let mut old = vec![0, 1, 2];
    while !old.is_empty() {
        let has_gone = |node: &usize| fleet.cluster.nodes[*node].log().contains("shutting down");
        eventually("a node to stop", || old.iter().any(has_gone)).await;
        // A change needs a quorum, and gives the others time to go wrongly.
        fleet.set_cap(50 + old.len() as u32).await;
        load.assert_undisturbed(&fleet).await;
        let gone: Vec<_> = old.extract_if(.., |node| has_gone(node)).collect();
        assert_eq!(gone.len(), 1);
        let node = &mut fleet.cluster.nodes[gone[0]];
        assert!(within(node.process.as_mut().unwrap().wait()).await.unwrap().success());
        node.start().unwrap();
    }
    load.assert_undisturbed(&fleet).await;
}

#[tokio::test]
async fn the_wait_ends_with_its_time_or_with_the_quorum() {
    for (wait, is_left_alone) in [("2s", false), ("1h", true)] {
        let mut fleet = start(wait).await;
        let [down, other, stopping] = &mut fleet.cluster.nodes[..] else { unreachable!() };
        wait_for("it to be ready", async || {
            http_get(&stopping.http, "/readyz").await.filter(|it| it.0 == 200)
        })
        .await;
        down.kill().await;
        stopping.process.as_ref().unwrap().signal(Signal::TERM);
        eventually("the wait", || stopping.log().contains(WAITS)).await;
        if is_left_alone {
            other.kill().await;
        }
        assert!(within(stopping.process.as_mut().unwrap().wait()).await.unwrap().success());
        assert_eq!(stopping.log().contains("--stop-wait is over"), !is_left_alone);
    }
}
