//! The part of each pod that holds leases. Internal to fleetcap: the Rust API on offer is `fleetcap-sdk`.
#![doc(hidden)]

#[deny(clippy::disallowed_methods, clippy::disallowed_types)]
pub mod admission;
pub mod clock;
pub mod link;
pub mod lock;
#[deny(clippy::disallowed_methods, clippy::disallowed_types)]
pub mod pool;
#[deny(clippy::disallowed_methods, clippy::disallowed_types)]
pub mod protocol;
mod sync;
