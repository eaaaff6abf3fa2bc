//! The Rust SDK across a fork.

use fleetcap_tests::real::*;

use crate::{FLEETCAP, command, leases, run};

/// Gives the vendor's peak under a cap of 3.
async fn peak_with_forks(busy_forks: u32) -> u32 {
    let fleet = Fleet::start(FLEETCAP, 1).await;
    fleet.set_cap(3).await;
    let arguments = [fleet.cluster.servers(), fleet.vendor.address().to_string(), busy_forks.to_string()];
    within(run(command(FLEETCAP).arg(forks::SUBCOMMAND).args(arguments))).await;
    assert_eq!(leases(&fleet).await, 0, "each process closes its own lease");
    fleet.vendor.counts().peak
}

#[tokio::test]
async fn a_child_gets_a_lease_of_its_own_and_neither_uses_nor_returns_its_parents_permits() {
    assert_eq!(peak_with_forks(0).await, 3);
}

#[tokio::test]
async fn every_handle_works_in_a_child_that_was_forked_while_other_threads_used_it() {
    assert_eq!(peak_with_forks(40).await, 3);
}
