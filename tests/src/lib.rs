//! What fleetcap's tests and measurements are built from.

pub mod arrivals;
pub mod batches;
pub mod pooling;
pub mod real;
pub mod sim;
pub mod trials;

use std::time::Duration;

/// Zeros if there are no samples.
pub fn quantiles<const N: usize>(mut samples: Vec<Duration>, parts: [f64; N]) -> [Duration; N] {
    samples.sort();
    let last = samples.len().saturating_sub(1) as f64;
    parts.map(|part| samples.get((last * part).round() as usize).copied().unwrap_or_default())
}
