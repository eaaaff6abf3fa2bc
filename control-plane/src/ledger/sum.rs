//! One capped sum of counts (R1 and R9).

use super::Source;

#[derive(Debug, Default)]
pub struct Sum {
    cap: u32,
    enforced: bool,
    attached: u64,
    /// Ceilings, whose slack can put the sum far over the cap.
    unheard: u64,
    /// Permits that attached leases gave back in this term, which no unheard lease can have.
    spare: u32,
}

impl Sum {
    pub fn set_cap(&mut self, cap: u32, enforced: bool) {
        self.cap = cap;
        self.enforced = enforced;
        // Permits that come back during a lowering may be the very ones that must go.
        if !enforced {
            self.spare = 0;
        }
    }

    pub fn add_unheard(&mut self, count: u32) {
        self.unheard += u64::from(count);
    }

    pub fn remove_unheard(&mut self, count: u32) {
        self.unheard -= u64::from(count);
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

    pub fn take(&mut self, permits: u32) -> Option<Source> {
        if permits > self.free() {
            return None;
        }
        let source = if permits <= self.headroom() { Source::Headroom } else { Source::Spare };
        self.spare = self.spare.saturating_sub(permits);
        self.attached += u64::from(permits);
        Some(source)
    }

    pub fn cap(&self) -> u32 {
        self.cap
    }

    pub fn counted(&self) -> u64 {
        self.attached + self.unheard
    }

    pub fn free(&self) -> u32 {
        self.headroom().max(self.spare)
    }

    pub fn excess(&self) -> u64 {
        self.attached.saturating_sub(self.cap.into())
    }

    fn headroom(&self) -> u32 {
        self.cap.saturating_sub(self.counted().try_into().unwrap_or(u32::MAX))
    }
}
