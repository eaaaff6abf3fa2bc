//! The permits that a caller has taken from a semaphore.

use std::num::NonZeroU64;

const NEVER_ZERO: NonZeroU64 = NonZeroU64::new(1 << 62).unwrap();

/// One permit: its number in the high half, and its era below. Releasing it uses it up.
#[derive(Debug)]
#[must_use]
pub struct Held(NonZeroU64);

/// All of one call's permits.
#[derive(Debug)]
#[must_use]
pub struct Taken {
    pub(super) first: Held,
    pub(super) permits: u32,
}

impl Held {
    #[inline]
    pub(super) fn new(era: u32, number: u32) -> Self {
        Self(NEVER_ZERO | (u64::from(number) << 32 | u64::from(era)))
    }

    #[inline]
    pub(super) fn era(&self) -> u32 {
        self.0.get() as u32
    }

    /// Differs from those of the half million permits before it.
    pub(super) fn number(&self) -> u32 {
        (self.0.get() >> 32) as u32
    }
}
