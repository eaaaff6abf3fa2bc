//! Splits a number of permits by demand.

/// Gives a pod with no demand some claim on headroom, so that an idle fleet is split evenly.
const IDLE_DEMAND: f64 = 0.1;
/// Enough to split the largest cap to within a millionth of a permit.
const BISECTIONS: usize = 48;

/// Max-min fair shares, which add up to `permits`.
///
/// When all demand fits, the rest is spread by the square root of demand, which is how a pod's load varies
/// around its mean. Every pod is then about as likely to run out as any other.
pub fn shares(permits: f64, demands: &[f64]) -> Vec<f64> {
    let headroom = permits - demands.iter().sum::<f64>();
    if headroom < 0.0 {
        let level = fair_level(permits, demands);
        return demands.iter().map(|demand| demand.min(level)).collect();
    }
    let spread = |demand: &f64| (demand + IDLE_DEMAND).sqrt();
    let total_spread: f64 = demands.iter().map(spread).sum();
    demands.iter().map(|demand| demand + headroom * spread(demand) / total_spread).collect()
}

/// What a class or a key brings to a [`split`].
#[derive(Clone, Copy, Debug)]
pub struct Bid {
    pub demand: f64,
    /// It gets this much whatever its demand, and this much before any is shared out by weight.
    pub floor: f64,
    pub reserved: f64,
    pub weight: f64,
    pub max: f64,
}

/// Like [`shares`], but weighted and within bounds, so the parts may add up to less.
pub fn split(permits: f64, bids: &[Bid]) -> Vec<f64> {
    if let [only] = bids {
        return vec![permits.min(only.max)];
    }
    let bounded = |bid: &Bid, permits: f64| permits.max(bid.floor).min(bid.max);
    let all_fits = bids.iter().map(|bid| bounded(bid, bid.demand)).sum::<f64>() <= permits;
    let part = |bid: &Bid, level: f64| match all_fits {
        true => bounded(bid, bid.demand + level * (bid.demand + IDLE_DEMAND).sqrt()),
        false => bounded(bid, bid.demand.min(bid.reserved + level * bid.weight)),
    };
    let (mut low, mut high) = (0.0, permits / IDLE_DEMAND);
    for _ in 0..BISECTIONS {
        let level = f64::midpoint(low, high);
        if bids.iter().map(|bid| part(bid, level)).sum::<f64>() > permits {
            high = level
        } else {
            low = level
        }
    }
    bids.iter().map(|bid| part(bid, low)).collect()
}

/// The share of each pod whose demand cannot be met.
fn fair_level(permits: f64, demands: &[f64]) -> f64 {
    let mut rising = demands.to_vec();
    rising.sort_by(f64::total_cmp);
    let mut left = permits;
    for (served, demand) in rising.iter().enumerate() {
        let level = left / (rising.len() - served) as f64;
        if *demand > level {
            return level;
        }
        left -= demand;
    }
    f64::INFINITY
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn small_demands_are_met_and_large_ones_split_the_rest() {
        assert_eq!(shares(50.0, &[100.0, 10.0, 30.0]), [20.0, 10.0, 20.0]);
    }

    #[test]
    fn reservations_come_first_and_the_rest_goes_by_weight() {
        let bid = |demand, reserved, weight| Bid { demand, floor: 2.0, reserved, weight, max: 30.0 };
        let parts =
            split(50.0, &[bid(99.0, 8.0, 1.0), bid(99.0, 0.0, 4.0), bid(0.0, 9.0, 1.0), bid(3.0, 0.0, 1.0)]);
        assert_eq!(parts.iter().map(|part| part.round()).collect::<Vec<_>>(), [15.0, 30.0, 2.0, 3.0]);
    }

    proptest! {
        #![proptest_config(crate::seeded(500))]

        #[test]
        fn shares_add_up_and_nobody_short_has_less_than_another(
            permits in 0.0..500.0f64,
            demands in prop::collection::vec(0.0..100.0f64, 1..20),
        ) {
            let shares = shares(permits, &demands);
            prop_assert!((shares.iter().sum::<f64>() - permits).abs() < 1e-6);
            let largest = shares.iter().copied().fold(0.0, f64::max);
            for (share, demand) in shares.iter().zip(&demands) {
                prop_assert!(share >= demand || *share >= largest - 1e-9);
            }
        }
    }
}
