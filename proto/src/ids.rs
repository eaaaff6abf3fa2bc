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
pub struct Account {
    pub lease: LeaseId,
    pub slot: SlotId,
}

impl Account {
    pub fn new(lease: u64, slot: u64) -> Self {
        Self { lease: LeaseId(lease), slot: SlotId(slot) }
    }
}

impl LeaseId {
    pub fn default_account(self) -> Account {
        Account { lease: self, slot: SlotId::DEFAULT }
    }

    /// Every account that the lease can have.
    pub fn accounts(self) -> std::ops::RangeInclusive<Account> {
        self.default_account()..=Account::new(self.0, u64::MAX)
    }
}
