//! The one word that every acquire and release changes.

/// From the low bits up: permits in use, how many are allowed, three flags, and a count of admissions. That count and
/// the lowest bit of the era ride along so that metrics cost no second atomic operation.
///
/// A *wide* word gives up the count, for numbers as large as any cost. The hot path never admits on one.
#[derive(Clone, Copy)]
pub struct Word(pub u64);

const FIELD_BITS: u32 = 21;
const FIELD: u64 = (1 << FIELD_BITS) - 1;
const WIDE_FIELD_BITS: u32 = 27;
const WIDE_FIELD: u64 = (1 << WIDE_FIELD_BITS) - 1;
/// How much of a wide word's allowance fits below the flags. The rest is above them.
const LOW_BITS: u32 = 2 * FIELD_BITS - WIDE_FIELD_BITS;
const LOW: u64 = (1 << LOW_BITS) - 1;
const ADMISSIONS_SHIFT: u32 = 2 * FIELD_BITS + 3;
pub const ONE_PERMIT: u64 = 1;
pub const ONE_ADMISSION: u64 = 1 << ADMISSIONS_SHIFT;
pub const WAITERS: u64 = 1 << (2 * FIELD_BITS);
pub const ODD_ERA: u64 = WAITERS << 1;
const WIDE: u64 = WAITERS << 2;

impl Word {
    pub fn in_flight(self) -> u32 {
        (self.0 & self.field()) as u32
    }

    pub fn allowed(self) -> u32 {
        let wide = (self.0 >> WIDE_FIELD_BITS & LOW) | self.admissions() << LOW_BITS;
        if self.is_wide() { wide as u32 } else { self.narrow_fields().1 }
    }

    pub fn idle(self) -> u32 {
        self.allowed().saturating_sub(self.in_flight())
    }

    #[inline]
    pub fn has_waiters(self) -> bool {
        self.0 & WAITERS != 0
    }

    pub fn is_wide(self) -> bool {
        self.0 & WIDE != 0
    }

    /// Whether the hot path may take a permit.
    #[inline]
    pub fn admits_plainly(self) -> bool {
        let (in_flight, allowed) = self.narrow_fields();
        in_flight < allowed && self.0 & (WAITERS | WIDE) == 0
    }

    /// Whether the hot path may ignore a release that left it so.
    #[inline]
    pub fn is_plainly_at_rest(self, keep_idle: u32) -> bool {
        let (in_flight, allowed) = self.narrow_fields();
        self.admits_plainly() && allowed - in_flight <= keep_idle
    }

    /// The low bits of the number of admissions, unless it is wide.
    #[inline]
    pub fn admissions(self) -> u64 {
        self.0 >> ADMISSIONS_SHIFT
    }

    /// The whole number, given an earlier value of it that is not far behind.
    pub fn admissions_since(self, earlier: u64) -> u64 {
        let since = self.admissions().wrapping_sub(earlier) & (u64::MAX >> ADMISSIONS_SHIFT);
        earlier + if self.is_wide() { 0 } else { since }
    }

    /// The whole era, given a reading of it that is at most one behind.
    #[inline]
    pub fn era(self, reading: u32) -> u32 {
        reading.wrapping_add((u32::from(self.0 & ODD_ERA != 0) ^ reading) & 1)
    }

    /// `None` if it cannot count so many.
    pub fn with_more_in_use(self, permits: u32) -> Option<Self> {
        let fits = u64::from(self.in_flight()) + u64::from(permits) <= self.field();
        fits.then(|| Self(self.0 + u64::from(permits)))
    }

    /// As many fewer are allowed, as far as that goes.
    pub fn without_permits(self, permits: u32) -> Self {
        Self(self.0 - u64::from(permits)).with_allowed(self.allowed().saturating_sub(permits))
    }

    pub fn with_allowed(self, allowed: u32) -> Self {
        let allowed = u64::from(allowed).min(self.field());
        Self(if self.is_wide() {
            let kept = self.0 & (WIDE_FIELD | WAITERS | ODD_ERA | WIDE);
            kept | (allowed & LOW) << WIDE_FIELD_BITS | (allowed >> LOW_BITS) << ADMISSIONS_SHIFT
        } else {
            self.0 & !(FIELD << FIELD_BITS) | allowed << FIELD_BITS
        })
    }

    /// `None` if it is wide already.
    pub fn widened(self) -> Option<Self> {
        (!self.is_wide()).then(|| self.laid_out(WIDE))?
    }

    /// `None` if it is not wide, or has too many permits in use.
    pub fn narrowed(self, admissions: u64) -> Option<Self> {
        self.is_wide().then(|| self.laid_out(admissions << ADMISSIONS_SHIFT))?
    }

    fn laid_out(self, base: u64) -> Option<Self> {
        let empty = Self(base | self.0 & (WAITERS | ODD_ERA));
        Some(empty.with_more_in_use(self.in_flight())?.with_allowed(self.allowed()))
    }

    fn field(self) -> u64 {
        if self.is_wide() { WIDE_FIELD } else { FIELD }
    }

    #[inline]
    fn narrow_fields(self) -> (u32, u32) {
        ((self.0 & FIELD) as u32, (self.0 >> FIELD_BITS & FIELD) as u32)
    }
}
