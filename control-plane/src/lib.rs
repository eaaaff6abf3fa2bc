//! The Raft-replicated control plane. Internal to fleetcap: the Rust API on offer is `fleetcap-sdk`.
//!
//! `state`, `ledger`, `allocator`, `leader`, `consensus` and `replica` are pure: they have no I/O, clock or
//! ambient randomness. The other modules are the shell that runs them.
#![doc(hidden)]

mod allocator;
pub mod auth;
pub mod backup;
pub mod consensus;
pub mod fault;
pub mod founding;
mod grpc;
mod http;
pub mod json;
pub mod leader;
mod ledger;
mod listener;
pub mod replica;
mod runtime;
pub mod server;
pub mod state;
pub mod store;

/// The same cases on every run.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
