//! The Raft-replicated control plane. Internal to fleetcap: the Rust API on offer is `fleetcap-sdk`.
//!
//! The modules that deny clippy's bans are pure: they have no I/O, clock or ambient randomness. The others are the
//! shell that runs them.
#![doc(hidden)]

#[deny(clippy::disallowed_methods, clippy::disallowed_types)]
mod allocator;
pub mod auth;
#[deny(clippy::disallowed_methods, clippy::disallowed_types)]
pub mod backup;
mod checksum;
#[deny(clippy::disallowed_methods, clippy::disallowed_types)]
pub mod consensus;
pub mod fault;
#[deny(clippy::disallowed_methods, clippy::disallowed_types)]
pub mod founding;
mod grpc;
mod http;
#[deny(clippy::disallowed_methods, clippy::disallowed_types)]
pub mod insight;
pub mod json;
#[deny(clippy::disallowed_methods, clippy::disallowed_types)]
pub mod leader;
#[deny(clippy::disallowed_methods, clippy::disallowed_types)]
mod ledger;
mod listener;
mod plain_text;
#[deny(clippy::disallowed_methods, clippy::disallowed_types)]
mod pushback;
pub mod registry;
#[deny(clippy::disallowed_methods, clippy::disallowed_types)]
pub mod replica;
mod runtime;
pub mod server;
#[deny(clippy::disallowed_methods, clippy::disallowed_types)]
pub mod state;
pub mod store;

/// The same cases on every run.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
