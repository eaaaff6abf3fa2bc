//! The part of each pod that holds leases. Internal to fleetcap: the Rust API on offer is `fleetcap-sdk`.
#![doc(hidden)]

pub mod clock;
pub mod link;
pub mod pool;
pub mod protocol;
mod sync;
