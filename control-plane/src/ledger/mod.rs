//! One limit's counts, ceilings and spare: the only place that can grant.
//!
//! A count is never below what its agent really holds. It rises only in [`Ledger::grant`], and falls only when
//! the agent says so or the lease has ended in the log (R2). A ledger lives for one leader's term.

mod sum;
mod sums;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};

use fleetcap_proto::{Account, LeaseId, SlotName, internal::LimitRecord};

pub use sums::{ClassTerms, Sums};

#[derive(Debug, Default)]
pub struct Ledger {
    sums: Sums,
    entries: BTreeMap<Account, Entry>,
}

#[derive(Debug)]
struct Entry {
    name: SlotName,
    count: u32,
    /// Whether the agent has reported to this leader. Until then the count is only the ceiling.
    attached: bool,
    applied_ceiling: u32,
    /// In log order.
    proposed_ceilings: VecDeque<u32>,
}

/// What a grant was paid from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// All counts fit the cap (R1).
    Headroom,
    /// They do not, but attached leases had given these permits back (R9).
    Spare,
}

/// An agent spoke of more permits than it can have.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{claimed} is more than the {held} that the lease can hold")]
pub struct Overdrawn {
    claimed: u32,
    held: u32,
}

impl Entry {
    /// R3: the next leader may inherit any prefix of what has been proposed.
    fn ceiling_in_force(&self) -> u32 {
        self.proposed_ceilings.iter().copied().fold(self.applied_ceiling, u32::min)
    }
}

impl Ledger {
    pub fn configure(&mut self, settings: &LimitRecord, enforced: bool) {
        self.sums.configure(settings, enforced);
    }

    /// R1: a slot from an earlier term counts at its ceiling until it is attached.
    pub fn inherit(&mut self, account: Account, name: SlotName, ceiling: u32) {
        self.sums.add_account(&name);
        self.sums.change(&name, |sum| sum.add_unheard(ceiling));
        let entry = Entry {
            name,
            count: ceiling,
            attached: false,
            applied_ceiling: ceiling,
            proposed_ceilings: VecDeque::new(),
        };
        assert!(self.entries.insert(account, entry).is_none(), "an account is entered once");
    }

    /// Fails, with no change, if the agent claims more than it can hold.
    pub fn check_holds(&self, account: Account, permits: u32) -> Result<(), Overdrawn> {
        let held = self.count(account);
        if permits > held { Err(Overdrawn { claimed: permits, held }) } else { Ok(()) }
    }

    /// Takes the agent's word for all that it holds.
    pub fn attach(&mut self, account: Account, permits: u32) -> Result<(), Overdrawn> {
        self.check_holds(account, permits)?;
        let Some(entry) = self.entries.get_mut(&account) else { return Ok(()) };
        if entry.attached {
            self.sums.change(&entry.name, |sum| sum.release(entry.count - permits));
        } else {
            self.sums.change(&entry.name, |sum| sum.remove_unheard(entry.count));
            self.sums.change(&entry.name, |sum| sum.add_attached(permits));
        }
        entry.count = permits;
        entry.attached = true;
        Ok(())
    }

    /// Books a `Return`.
    pub fn take_back(&mut self, account: Account, permits: u32) -> Result<(), Overdrawn> {
        match self.entries.get_mut(&account).filter(|entry| entry.attached) {
            Some(entry) if permits <= entry.count => {
                entry.count -= permits;
                self.sums.change(&entry.name, |sum| sum.release(permits));
                Ok(())
            }
            entry => Err(Overdrawn { claimed: permits, held: entry.map_or(0, |entry| entry.count) }),
        }
    }

    /// Frees the permits of a slot that is closed, or whose lease's end has been applied.
    pub fn remove(&mut self, account: Account) {
        let Some(Entry { name, count, attached, .. }) = self.entries.remove(&account) else { return };
        self.sums.change(&name, |sum| if attached { sum.release(count) } else { sum.remove_unheard(count) });
        self.sums.remove_account(&name);
    }

    /// Raises a count, if the ceiling and every sum that the account belongs to allow it.
    pub fn grant(&mut self, account: Account, permits: u32) -> Option<Source> {
        if permits > self.room(account).min(self.free_for(account)) {
            return None;
        }
        let (entry, source) = (self.entries.get_mut(&account)?, self.sums.source_of(permits));
        self.sums.change(&entry.name, |sum| sum.take(permits));
        entry.count += permits;
        Some(source)
    }

    /// Lends no more of a class's reservation than is left beyond `permits`. It can only make grants rarer.
    pub fn expect_use(&mut self, class: &str, permits: u32) {
        self.sums.expect_use(class, permits);
    }

    /// Notes a ceiling that is about to be proposed. It is refused if it is below the count (R3).
    #[must_use]
    pub fn propose_ceiling(&mut self, account: Account, ceiling: u32) -> bool {
        let entry = self.entries.get_mut(&account).filter(|entry| entry.attached && ceiling >= entry.count);
        entry.map(|entry| entry.proposed_ceilings.push_back(ceiling)).is_some()
    }

    pub fn apply_ceiling(&mut self, account: Account, ceiling: u32) {
        let Some(entry) = self.entries.get_mut(&account) else { return };
        assert_eq!(
            entry.proposed_ceilings.pop_front(),
            Some(ceiling),
            "ceilings apply in the order proposed"
        );
        assert!(entry.count <= ceiling, "the log must bound every count");
        entry.applied_ceiling = ceiling;
    }

    pub fn sums(&self) -> &Sums {
        &self.sums
    }

    /// How many permits the sums would let an account be granted now.
    pub fn free_for(&self, account: Account) -> u32 {
        self.name(account).map_or(0, |name| self.sums.free_for(name))
    }

    /// The most that an account could ever be granted.
    pub fn cap_for(&self, account: Account) -> u32 {
        self.name(account).map_or(0, |name| self.sums.cap_for(name))
    }

    pub fn name(&self, account: Account) -> Option<&SlotName> {
        self.entries.get(&account).map(|entry| &entry.name)
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Each account, with its name and its count.
    pub fn accounts(&self) -> impl Iterator<Item = (Account, &SlotName, u32)> {
        self.entries.iter().map(|(account, entry)| (*account, &entry.name, entry.count))
    }

    pub fn accounts_of(&self, lease: LeaseId) -> impl Iterator<Item = Account> {
        self.entries.range(lease.accounts()).map(|(account, _)| *account)
    }

    /// Whether the log has no record of it, and is not about to.
    pub fn is_unlogged(&self, account: Account) -> bool {
        self.entries
            .get(&account)
            .is_none_or(|entry| entry.applied_ceiling == 0 && entry.proposed_ceilings.is_empty())
    }

    pub fn count(&self, account: Account) -> u32 {
        self.entries.get(&account).map_or(0, |entry| entry.count)
    }

    pub fn is_attached(&self, account: Account) -> bool {
        self.entries.get(&account).is_some_and(|entry| entry.attached)
    }

    /// How far the count may rise without a new log entry.
    pub fn room(&self, account: Account) -> u32 {
        let entry = self.entries.get(&account).filter(|entry| entry.attached);
        entry.map_or(0, |entry| entry.ceiling_in_force().saturating_sub(entry.count))
    }

    /// The ceiling once all that is proposed has been applied.
    pub fn planned_ceiling(&self, account: Account) -> u32 {
        let planned =
            |entry: &Entry| entry.proposed_ceilings.back().copied().unwrap_or(entry.applied_ceiling);
        self.entries.get(&account).map_or(0, planned)
    }
}
