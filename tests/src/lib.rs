//! What fleetcap's tests and measurements are built from.

pub mod arrivals;
pub mod pooling;
pub mod real;
pub mod sim;
