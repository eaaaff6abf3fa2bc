//! The buckets in which agents report how long their calls took.

use std::time::Duration;

/// The last one ends after about 36 hours, and takes anything longer too.
pub const BUCKETS: usize = 217;
const PER_DOUBLING: f64 = 8.0;

pub fn bucket_of(held: Duration) -> usize {
    (((held.as_secs_f64() * 1e3).log2() * PER_DOUBLING).ceil() as usize).min(BUCKETS - 1)
}

pub fn upper_bound(bucket: usize) -> Duration {
    Duration::from_secs_f64((bucket as f64 / PER_DOUBLING).exp2() / 1e3)
}

/// The best guess at a call in it. Those under a millisecond all share the first.
pub fn middle(bucket: usize) -> Duration {
    upper_bound(bucket).div_f64((0.5 / PER_DOUBLING).exp2())
}

#[test]
fn a_bucket_rounds_up_by_at_most_a_tenth() {
    for held in [1, 7, 200, 10_000, 86_400_000].map(Duration::from_millis) {
        assert!((held..held.mul_f64(1.1)).contains(&upper_bound(bucket_of(held))), "{held:?}");
    }
    assert_eq!([Duration::ZERO, Duration::MAX].map(bucket_of), [0, BUCKETS - 1]);
}
