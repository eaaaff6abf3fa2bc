//! Takes agents' reports, borrows and returns to a limit's book, and carries out what the allocator orders.

use fleetcap_proto::{
    Account, LeaseId, LimitName, Moment,
    internal::{Change, MarkEnforced, SetCeiling},
    v1::{Borrow, Report, Return, ToAgent},
};

use super::{Book, Leader, StreamId, book::Reading};
use crate::{
    allocator::{Desk, Order},
    fault::Fault,
    ledger::Source,
    state::State,
};

/// Far above any real demand or length of a call, and low enough to do arithmetic on.
const MAX_REPORTED: f32 = 1e9;

impl Leader {
    pub(super) fn report(
        &mut self,
        now: Moment,
        from: StreamId,
        report: Report,
        state: &State,
    ) -> Result<(), Fault> {
        for (field, value) in [("demand", report.demand), ("hold_seconds", report.hold_seconds)] {
            if !(0.0..=MAX_REPORTED).contains(&value) {
                return Err(Fault::invalid(field, format!("{value} is not between 0 and {MAX_REPORTED}")));
            }
        }
        let account = Account::new(report.lease_id, report.slot);
        let Some(limit) = self.limit_bound_to(from, account.lease)? else { return Ok(()) };
        if report.leaving
            && self
                .leases
                .get_mut(&account.lease)
                .is_some_and(|tenure| !std::mem::replace(&mut tenure.leaving, true))
        {
            self.book(&limit).withdraw(account.lease);
        }
        self.use_slot(now, &limit, account, (&report.class, &report.key), state)?;
        let book = self.book(&limit);
        if let Some(reading) = book.readings.get_mut(&account) {
            *reading =
                Reading { in_flight: report.in_flight, waiting: report.waiting, demand: report.demand };
            book.allocator.handle_report(now, account, &report);
        }
        self.settle(now, &limit, state);
        Ok(())
    }

    pub(super) fn borrow(
        &mut self,
        now: Moment,
        from: StreamId,
        borrow: &Borrow,
        state: &State,
    ) -> Result<(), Fault> {
        let account = Account::new(borrow.lease_id, borrow.slot);
        let Some(limit) = self.limit_bound_to(from, account.lease)? else { return Ok(()) };
        if let Some(refusal) = self.use_slot(now, &limit, account, (&borrow.class, &borrow.key), state)? {
            self.send(from, ToAgent::Saturated(refusal));
            return Ok(());
        }
        let mut orders = Vec::new();
        let book = self.book(&limit);
        book.allocator.handle_borrow(now, account, borrow, &mut Desk::new(&mut book.ledger, &mut orders));
        self.carry_out(&limit, orders);
        self.settle(now, &limit, state);
        Ok(())
    }

    pub(super) fn take_back(
        &mut self,
        now: Moment,
        from: StreamId,
        returned: &Return,
        state: &State,
    ) -> Result<(), Fault> {
        let account = Account::new(returned.lease_id, returned.slot);
        let Some(limit) = self.limit_bound_to(from, account.lease)? else { return Ok(()) };
        let book = self.book(&limit);
        book.ledger
            .take_back(account, returned.permits)
            .map_err(|problem| Fault::invalid("permits", problem))?;
        book.allocator.handle_return(now, account, returned);
        book.readings.entry(account).and_modify(|reading| reading.in_flight = returned.in_flight);
        self.settle(now, &limit, state);
        Ok(())
    }

    pub(super) fn apply_ceiling(&mut self, now: Moment, account: Account, ceiling: u32, state: &State) {
        let Some(limit) = self.leases.get(&account.lease).map(|tenure| tenure.limit.clone()) else { return };
        self.book(&limit).apply_ceiling(account, ceiling);
        self.settle(now, &limit, state);
    }

    /// `None` for a lease that has ended or been taken away, which an honest agent may not have heard yet.
    pub(super) fn limit_bound_to(&self, stream: StreamId, id: LeaseId) -> Result<Option<LimitName>, Fault> {
        match self.leases.get(&id) {
            Some(tenure) if tenure.stream == Some(stream) => Ok(Some(tenure.limit.clone())),
            Some(tenure) if !tenure.ending && self.streams[&stream].access.allows_limit(&tenure.limit) => {
                Err(Fault::invalid("lease_id", format!("lease {} is not attached to this stream", id.0)))
            }
            _ => Ok(None),
        }
    }

    pub(super) fn book(&mut self, limit: &LimitName) -> &mut Book {
        self.books.get_mut(limit).expect("every lease has a book")
    }

    /// Lets the allocator act on whatever has changed for a limit.
    pub(super) fn settle(&mut self, now: Moment, name: &LimitName, state: &State) {
        self.changed.insert(name.clone());
        let Some(book) = self.books.get_mut(name) else { return };
        let Some(limit) = state.limit(name.as_str()).filter(|limit| !limit.leases.is_empty()) else {
            self.book_wakeups.remove(&(book.wake_at, name.clone()));
            self.books.remove(name);
            return;
        };
        book.follow(limit);
        let mut orders = Vec::new();
        book.allocator.act(now, &mut Desk::new(&mut book.ledger, &mut orders));
        let wake_at = book.allocator.next_timeout();
        if wake_at != book.wake_at {
            self.book_wakeups.remove(&(book.wake_at, name.clone()));
            self.book_wakeups.insert((wake_at, name.clone()));
            book.wake_at = wake_at;
        }
        let enforced = book.newly_enforced();
        self.carry_out(name, orders);
        if let Some(version) = enforced {
            self.propose(Change::MarkEnforced(MarkEnforced { name: name.to_string(), version }));
        }
    }

    pub(super) fn carry_out(&mut self, limit: &LimitName, orders: Vec<Order>) {
        for order in orders {
            match order {
                Order::Grant(grant, source) => {
                    self.counters.grants += 1;
                    self.counters.grants_from_spare += u64::from(source == Source::Spare);
                    self.tell(LeaseId(grant.lease_id), ToAgent::Grant(grant));
                }
                Order::Tell(account, message) => self.tell(account.lease, message),
                Order::ProposeCeiling(account, ceiling) => {
                    let name = self.books[limit].ledger.name(account).filter(|_| ceiling > 0);
                    let (class, key) =
                        name.map(|name| (name.class.to_string(), name.key.to_string())).unwrap_or_default();
                    let change =
                        SetCeiling { lease_id: account.lease.0, slot: account.slot.0, ceiling, class, key };
                    self.propose(Change::SetCeiling(change));
                }
            }
        }
    }

    fn tell(&mut self, lease: LeaseId, message: ToAgent) {
        if let Some(stream) = self.leases.get(&lease).and_then(|tenure| tenure.stream) {
            self.send(stream, message);
        }
    }
}
