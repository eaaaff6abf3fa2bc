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
        let sums = self.0.iter().scan(0u32, |sum, cost| {
            *sum = sum.checked_add(*cost)?;
            Some(*sum)
        });
        let (callers, sum) = (1..).zip(sums.take_while(|sum| *sum <= permits)).last().unwrap_or((0, 0));
        // Those behind are guessed to cost what the last does. To serve them one at a time would take unbounded work.
        let last = self.0.back().copied().unwrap_or(1);
        let behind = if callers as usize == self.0.len() { (permits - sum) / last } else { 0 };
        (callers + behind, sum + behind * last)
    }

    /// The last is kept, as the best guess for those behind it.
    pub fn forget_first(&mut self, callers: u32) {
        self.0.drain(..self.0.len().saturating_sub(1).min(callers as usize));
    }
}

#[cfg(test)]
mod tests {
    use super::Costs;

    #[test]
    fn permits_serve_whole_costs_in_order_and_any_number_behind_the_last_at_once() {
        let costs = Costs::new(&[5, 20, 2]);
        let served = [4, 24, 26, 28, 10_000_000].map(|permits| costs.served_by(permits));
        assert_eq!(served, [(0, 0), (1, 5), (2, 25), (3, 27), (4_999_989, 9_999_999)]);
        assert_eq!(Costs::default().served_by(7), (7, 7));
    }
}
