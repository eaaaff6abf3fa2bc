//! What fleetcap's tests and measurements are built from.

pub mod real;
