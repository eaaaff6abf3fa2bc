//! The Compose file, on the real image.

use fleetcap_tests::real::*;
use serde_json::Value;

use crate::{Finally, IMAGE, read, run};

#[test]
fn one_service_builds_the_image_and_the_others_come_after_it() {
    let file: Value = serde_saphyr::from_str(&read("deploy/compose.yaml")).unwrap();
    for (name, service) in file["services"].as_object().unwrap() {
        assert_eq!(
            (service["build"].is_object(), service["depends_on"].is_null()),
            (name == "node1", name == "node1")
        );
    }
}

#[tokio::test]
#[ignore = "needs Docker, docker-compose, debootstrap and root"]
async fn the_cap_holds_while_pods_scale_out_and_the_leader_is_cut_off_the_network() {
    assert_eq!(
        run(&format!("docker run --rm --network none --entrypoint id {} -u", *IMAGE)).unwrap(),
        "65532\n"
    );
    let project = format!("fleetcap{}", std::process::id());
    let [grpc, http] = [(); 2].map(|()| free_address().as_str().replace("127.0.0.1:", ""));
    let settings =
        format!("FLEETCAP_IMAGE={} FLEETCAP_COMPOSE_GRPC={grpc} FLEETCAP_COMPOSE_HTTP={http}", *IMAGE);
    let compose =
        format!("env {settings} docker-compose --project-name {project} --file deploy/compose.yaml");
    let _down = Finally(format!("{compose} down --volumes --timeout 0"));
    let container =
        |service: &str| run(&format!("{compose} ps --quiet {service}")).unwrap().trim().to_owned();

    run(&format!("{compose} up --detach --no-build --scale pod=2")).unwrap();
    let vendor = container("vendor");
    let ask = |command: &str| {
        serde_json::from_str::<Value>(
            &run(&format!("docker exec {vendor} fleetcap {command} --output json")).ok()?,
        )
        .ok()
    };
    let counted = |what: &str| {
        let line = run(&format!("docker logs --tail 1 {vendor}")).unwrap();
        line.split_whitespace()
            .find_map(|pair| pair.strip_prefix(what)?.strip_prefix('=')?.parse::<u64>().ok())
            .unwrap_or(0)
    };
    let until_all_share = async |pods: u64| {
        let shares = |limit: Value| {
            limit["limit"]["leases"]
                .as_array()
                .is_some_and(|leases| leases.iter().all(|it| it["state"] == "active"))
        };
        eventually("every pod's calls", || {
            counted("callers") == pods && ask("limit get fraud-vendor").is_some_and(shares)
        })
        .await;
        let goal = counted("completed") + 500;
        eventually("calls to be completed", || counted("completed") >= goal).await;
    };
    until_all_share(2).await;
    run(&format!("{compose} up --detach --no-build --no-recreate --scale pod=10 pod")).unwrap();
    until_all_share(10).await;

    let leader = || Some(ask("cluster status")?["leader"].as_str()?.to_owned());
    let cut_off = wait_for("a leader", async || leader()).await;
    run(&format!("docker network disconnect {project}_default {}", container(&format!("node{cut_off}"))))
        .unwrap();
    eventually("another leader", || leader().is_some_and(|leader| leader != cut_off)).await;
    until_all_share(10).await;
    assert!((48..=50).contains(&counted("peak")), "the vendor saw {}", counted("peak"));
}
