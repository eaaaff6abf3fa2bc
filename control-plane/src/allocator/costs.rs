//! The costs of the first few callers of one claim, so that each is granted all of its permits or none.

use std::collections::VecDeque;

use fleetcap_proto::bounds::MAX_WAITS_PER_CLAIM;

/// Empty on a limit that counts calls.
#[derive(Debug, Default)]
pub struct Costs(VecDeque<u32>);

impl Costs {
    pub fn new(costs: &[u32]) -> Self {
        Self(costs.iter().take(MAX_WAITS_PER_CLAIM).map(|cost| (*cost).max(1)).collect())
    }

    pub fn first(&self) -> u32 {
        self.0.front().copied().unwrap_or(1)
    }

    /// How many of the first callers these permits would serve, and how many of the permits they would take.
    pub fn served_by(&self, permits: u32) -> (u32, u32) {
        if self.0.is_empty() {
            return (permits, permits);
        }
        let sums = self.0.iter().scan(0u32, |sum, cost| {
            *sum = sum.checked_add(*cost)?;
            Some(*sum)
        });
        (1..).zip(sums.take_while(|sum| *sum <= permits)).last().unwrap_or((0, 0))
    }

    /// The last is kept, as the best guess for those behind it.
    pub fn forget_first(&mut self, callers: u32) {
        self.0.drain(..self.0.len().saturating_sub(1).min(callers as usize));
    }
}
