//! Ids that must not be mixed up.

/// A lease: the index of the log entry that opened it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LeaseId(pub u64);

/// An agent process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct AgentId(pub u64);

/// A part of a lease whose permits are counted on their own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SlotId(pub u64);

impl SlotId {
    pub const DEFAULT: Self = Self(0);
}

/// What has a count and a ceiling: one slot of one lease.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SlotRef {
    pub lease: LeaseId,
    pub slot: SlotId,
}

impl SlotRef {
    pub fn new(lease: u64, slot: u64) -> Self {
        Self { lease: LeaseId(lease), slot: SlotId(slot) }
    }
}

impl LeaseId {
    pub fn default_slot(self) -> SlotRef {
        SlotRef { lease: self, slot: SlotId::DEFAULT }
    }

    /// Every slot that the lease can have.
    pub fn slots(self) -> std::ops::RangeInclusive<SlotRef> {
        self.default_slot()..=SlotRef::new(self.0, u64::MAX)
    }
}
