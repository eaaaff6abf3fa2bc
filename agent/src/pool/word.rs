//! The one word that every acquire and release changes.

/// From the low bits up: calls in flight, how many are allowed, a waiters flag, the lowest bit of the era, and a
/// count of admissions. The last two ride along so that metrics cost no second atomic operation.
#[derive(Clone, Copy)]
pub struct Word(pub u64);

const FIELD_BITS: u32 = 21;
const FIELD: u64 = (1 << FIELD_BITS) - 1;
const ADMISSIONS_SHIFT: u32 = 2 * FIELD_BITS + 2;
pub const ONE_CALL: u64 = 1;
pub const ONE_ADMISSION: u64 = 1 << ADMISSIONS_SHIFT;
pub const WAITERS: u64 = 1 << (2 * FIELD_BITS);
pub const ODD_ERA: u64 = WAITERS << 1;

impl Word {
    #[inline]
    pub fn in_flight(self) -> u32 {
        (self.0 & FIELD) as u32
    }

    #[inline]
    pub fn allowed(self) -> u32 {
        (self.0 >> FIELD_BITS & FIELD) as u32
    }

    #[inline]
    pub fn idle(self) -> u32 {
        self.allowed().saturating_sub(self.in_flight())
    }

    #[inline]
    pub fn has_waiters(self) -> bool {
        self.0 & WAITERS != 0
    }

    /// The low bits of the number of admissions.
    #[inline]
    pub fn admissions(self) -> u64 {
        self.0 >> ADMISSIONS_SHIFT
    }

    /// The whole number, given an earlier value of it that is not far behind.
    pub fn admissions_since(self, earlier: u64) -> u64 {
        earlier + (self.admissions().wrapping_sub(earlier) & (u64::MAX >> ADMISSIONS_SHIFT))
    }

    /// The whole era, given a reading of it that is at most one behind.
    #[inline]
    pub fn era(self, reading: u32) -> u32 {
        reading.wrapping_add((u32::from(self.0 & ODD_ERA != 0) ^ reading) & 1)
    }

    /// As many fewer calls are allowed, as far as that goes.
    pub fn without_calls(self, calls: u32) -> Self {
        Self(self.0 - u64::from(calls) * ONE_CALL).with_allowed(self.allowed().saturating_sub(calls))
    }

    pub fn with_allowed(self, allowed: u32) -> Self {
        Self(self.0 & !(FIELD << FIELD_BITS) | u64::from(allowed).min(FIELD) << FIELD_BITS)
    }
}
