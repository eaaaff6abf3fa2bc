//! One capped sum of counts (R1 and R9).

use super::Source;

#[derive(Debug, Default)]
pub struct Sum {
    cap: u32,
    enforced: bool,
    /// What pushback leaves of it. No promise rests on this.
    soft_cap: Option<u32>,
    attached: u64,
    /// Ceilings, whose slack can put the sum far over the cap.
    unheard: u64,
    /// A rate's permits that were spent under leases of earlier terms. Like ceilings, they never become spare.
    inherited: u64,
    /// Permits that attached leases gave back in this term, which no unheard lease can have.
    spare: u32,
}

impl Sum {
    pub fn new(cap: u32, enforced: bool) -> Self {
        Self { cap, enforced, ..Self::default() }
    }

    pub fn set_cap(&mut self, cap: u32, enforced: bool) {
        self.cap = cap;
        self.enforced = enforced;
        // Permits that come back during a lowering may be the very ones that must go.
        if !enforced {
            self.spare = 0;
        }
    }

    pub fn set_soft_cap(&mut self, soft_cap: Option<u32>) {
        self.soft_cap = soft_cap;
    }

    pub fn add_unheard(&mut self, count: u32) {
        self.unheard += u64::from(count);
    }

    pub fn remove_unheard(&mut self, count: u32) {
        self.unheard -= u64::from(count);
    }

    pub fn add_inherited(&mut self, count: u32) {
        self.inherited += u64::from(count);
    }

    pub fn remove_inherited(&mut self, count: u32) {
        self.inherited -= u64::from(count);
    }

    pub fn add_attached(&mut self, count: u32) {
        self.attached += u64::from(count);
    }

    /// An attached lease's count fell.
    pub fn release(&mut self, permits: u32) {
        self.attached -= u64::from(permits);
        if self.enforced {
            self.spare = self.spare.saturating_add(permits);
        }
    }

    /// The caller has checked that so many are free.
    pub fn take(&mut self, permits: u32) {
        assert!(permits <= self.free(), "every sum must allow a grant");
        self.spare = self.spare.saturating_sub(permits);
        self.attached += u64::from(permits);
    }

    pub fn source_of(&self, permits: u32) -> Source {
        if permits <= self.headroom() { Source::Headroom } else { Source::Spare }
    }

    pub fn cap(&self) -> u32 {
        self.cap
    }

    pub fn usable_cap(&self) -> u32 {
        self.soft_cap.map_or(self.cap, |soft_cap| soft_cap.min(self.cap))
    }

    pub fn attached(&self) -> u32 {
        self.attached.try_into().unwrap_or(u32::MAX)
    }

    pub fn counted(&self) -> u64 {
        self.attached + self.unheard + self.inherited
    }

    pub fn has_unheard(&self) -> bool {
        self.unheard > 0
    }

    pub fn free(&self) -> u32 {
        let free = self.headroom().max(self.spare);
        self.soft_cap.map_or(free, |soft_cap| free.min(soft_cap.saturating_sub(self.attached())))
    }

    /// How far the attached counts, and `withheld` more, are over the usable cap. Unheard leases are no reason to recall.
    pub fn excess(&self, withheld: u64) -> u64 {
        (self.attached + withheld).saturating_sub(self.usable_cap().into())
    }

    pub fn fits(&self) -> bool {
        self.counted() <= self.cap.into()
    }

    fn headroom(&self) -> u32 {
        self.cap.saturating_sub(self.counted().try_into().unwrap_or(u32::MAX))
    }
}
