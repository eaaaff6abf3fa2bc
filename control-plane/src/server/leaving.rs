//! Holds up a node's stop while the cluster needs its vote.
//!
//! A node says that it is going before it asks the others, and counts none that says the same. So of two that ask at once,
//! at least one sees the other.

use std::{
    sync::{Arc, atomic::Ordering::SeqCst},
    time::Duration,
};

use tokio::{task::JoinSet, time::sleep};

use super::enrolling::{enrol, is_listed, surplus};
use crate::{registry, runtime::node::Node};

const IDENTIFY_TIMEOUT: Duration = Duration::from_secs(2);

/// The other voters.
#[derive(Clone, Copy)]
struct Others {
    all: usize,
    running: usize,
    available: usize,
}

pub async fn until_spared(node: &Arc<Node>) {
    let mut has_said_why = false;
    while !can_be_spared(node).await {
        node.is_going.store(false, SeqCst);
        if !std::mem::replace(&mut has_said_why, true) {
            tracing::warn!(
                "the cluster would have no quorum without this node; it stops once another is ready"
            );
        }
        // By chance, so that two nodes do not keep seeing each other.
        sleep(Duration::from_millis(fastrand::u64(200..1_000))).await;
    }
}

async fn can_be_spared(node: &Arc<Node>) -> bool {
    let voters = node.inspect(|replica, _| replica.state().members.voters().collect::<Vec<_>>()).await;
    let Some(voters) = voters else { return true };
    let mut is_shrinking = false;
    if let Some(registry) = &node.registry {
        match registry.nodes().await {
            Err(registry::Error::Refused(_)) => return true,
            Err(registry::Error::NoAnswer(_)) => {}
            // It will not be back, so it must not stay a member.
            Ok(nodes) if !is_listed(&node.id(), &nodes) && enrol(node, &nodes).await.is_ok() => return true,
            Ok(nodes) => is_shrinking = !surplus(node, &**registry, &nodes).await.is_empty(),
        }
    }
    let own = node.introduction.raft_id;
    if !voters.contains(&own) {
        return true;
    }
    node.is_going.store(true, SeqCst);
    let others = ask(node, voters.into_iter().filter(|id| *id != own)).await;
    // While members are being removed, those that are counted on may be the next.
    others.have_no_quorum() || !is_shrinking && others.can_spare_one()
}

async fn ask(node: &Arc<Node>, voters: impl Iterator<Item = u64>) -> Others {
    let mut asking = JoinSet::new();
    for (id, node) in voters.zip(std::iter::repeat(node.clone())) {
        asking.spawn(async move {
            let address = node.directory().address(id)?;
            let answer = node.identify(&address, IDENTIFY_TIMEOUT).await.ok()?.into_inner();
            (answer.identity?.raft_id == id).then_some(!answer.is_unavailable)
        });
    }
    let answers = asking.join_all().await;
    let running = answers.iter().flatten();
    Others {
        all: answers.len(),
        running: running.clone().count(),
        available: running.filter(|is| **is).count(),
    }
}

impl Others {
    /// Even with this node.
    fn have_no_quorum(self) -> bool {
        self.running + 1 < self.majority()
    }

    /// Clusters of one and two never could, so waiting would not help them.
    fn can_spare_one(self) -> bool {
        self.available >= self.majority() || self.all < self.majority()
    }

    fn majority(self) -> usize {
        self.all.div_ceil(2) + 1
    }
}

#[test]
fn a_node_waits_only_if_that_can_keep_a_quorum() {
    let spares = |all, running, available| {
        let others = Others { all, running, available };
        others.have_no_quorum() || others.can_spare_one()
    };
    assert!(spares(2, 2, 2) && spares(4, 3, 3) && spares(3, 3, 3));
    assert!(
        !spares(2, 2, 1)
            && !spares(2, 1, 1)
            && !spares(2, 1, 0)
            && !spares(4, 4, 2)
            && !spares(4, 2, 2)
            && !spares(3, 3, 2)
    );
    assert!(spares(0, 0, 0) && spares(1, 1, 1) && spares(2, 0, 0) && spares(4, 1, 0));
}
