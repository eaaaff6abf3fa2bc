//! Splits a number of permits by demand.

/// Gives a pod with no demand some claim on headroom, so that an idle fleet is split evenly.
const IDLE_DEMAND: f64 = 0.1;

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
