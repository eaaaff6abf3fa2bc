//! The pool, from one thread.

use std::{sync::Arc, task::Waker, time::Duration};

use fleetcap_agent::pool::{LeaseStatus, Permits, Pool, PoolGroup, Refusal, Turn, Waiter, Waits};
use fleetcap_proto::{Moment, SlotName};

const NOW: Moment = Moment(10);
const DEADLINE: Moment = Moment(100);
const BORROWER: Waits =
    Waits { borrow_wait: Some(Duration::from_nanos(50)), queue_limit: 0, max_wait: Duration::ZERO, cost: 1 };
const QUEUER: Waits = Waits { queue_limit: 1, max_wait: Duration::from_nanos(80), ..BORROWER };

fn leased(permits: u32) -> Arc<Pool> {
    let pool = PoolGroup::new("limit", |_| true).pool(&SlotName::default());
    pool.group.guard.loss.set_lost_at(Moment(150));
    pool.group.set_status(LeaseStatus::Leased, DEADLINE);
    pool.semaphore.allow(permits);
    pool
}

/// `None` while it waits.
fn poll(pool: &Pool, waiter: Waiter, now: Moment) -> Option<Result<(), Refusal>> {
    match pool.poll(waiter, now, Waker::noop()) {
        Turn::Waiting(_) => None,
        Turn::Served(_) => Some(Ok(())),
        Turn::Refused(refusal) => Some(Err(refusal)),
    }
}

#[test]
fn nothing_is_admitted_from_the_deadline_on_even_if_no_timer_has_run() {
    let pool = leased(2);
    let ticket = pool.try_begin(&Moment(99)).unwrap();
    assert_eq!(pool.try_acquire(DEADLINE, 1).unwrap_err(), Refusal::NoLease);
    assert!(!pool.is_lost(ticket.call_id(), &Moment(149)) && pool.is_lost(ticket.call_id(), &Moment(150)));
}

#[test]
fn a_released_permit_goes_to_the_first_waiter_and_not_to_a_newcomer() {
    let pool = leased(1);
    let ticket = pool.try_begin(&NOW).unwrap();
    let [first, second] = [(); 2].map(|()| pool.wait(NOW, BORROWER).unwrap());
    pool.release(ticket, &NOW);
    assert_eq!(pool.try_acquire(NOW, 1).unwrap_err(), Refusal::Full);
    assert_eq!(poll(&pool, second, NOW), None);
    assert_eq!(poll(&pool, first, NOW), Some(Ok(())));
}

#[test]
fn a_waiter_that_wakes_after_the_deadline_is_refused_and_leaks_nothing() {
    let pool = leased(0);
    let place = pool.wait(NOW, BORROWER).unwrap();
    pool.semaphore.allow(1);
    assert_eq!(poll(&pool, place, DEADLINE), Some(Err(Refusal::NoLease)));
    assert_eq!(pool.semaphore.in_flight(), 0);
}

#[test]
fn a_permit_set_aside_under_a_lost_lease_is_not_used_under_the_next() {
    let pool = leased(0);
    let place = pool.wait(NOW, BORROWER).unwrap();
    pool.semaphore.allow(1);
    pool.semaphore.allow(0);
    pool.group.guard.loss.lose_calls();
    assert_eq!(poll(&pool, place, NOW), Some(Err(Refusal::NoLease)));
}

#[test]
fn saturation_refuses_borrowers_and_spares_the_queue() {
    let pool = leased(0);
    let [queued, borrower] = [(); 2].map(|()| pool.wait(NOW, QUEUER).unwrap());
    pool.refuse_borrowers(u32::MAX, 0, DEADLINE);
    assert_eq!(poll(&pool, queued, NOW), None);
    assert_eq!(poll(&pool, borrower, NOW), Some(Err(Refusal::Full)));
    assert_eq!(pool.wait(NOW, QUEUER).unwrap_err(), Refusal::Full);
}

#[test]
fn admissions_are_counted_past_the_bits_that_the_word_has_for_them() {
    let pool = leased(1);
    for _ in 0..5_000_000 {
        pool.release(pool.try_begin(&NOW).unwrap(), &NOW);
    }
    assert_eq!((pool.admitted(), pool.semaphore.in_flight(), pool.semaphore.idle()), (5_000_000, 0, 1));
}

#[test]
fn a_shadow_meets_the_fate_that_its_call_would_have() {
    let pool = leased(0);
    pool.group.set_observing(true);
    let [first, rest @ ..] =
        [BORROWER, BORROWER, QUEUER].map(|waits| pool.admit_without_permit(NOW, waits).unwrap());
    pool.semaphore.allow(1);
    assert_eq!(pool.expire_shadows(Moment(60)), Moment(90), "the queued one waits on");
    pool.release(first, &NOW);
    let usage = pool.take_usage();
    assert_eq!((usage.calls.admitted, usage.calls.would_refuse, usage.calls.refused), (3, 1, 0));
    assert_eq!((pool.running(), pool.semaphore.in_flight()), (2, 1));
    rest.into_iter().for_each(|call| _ = pool.release(call, &NOW));
    assert_eq!((pool.running(), pool.semaphore.idle(), pool.group.observing.running_calls()), (0, 1, 0));
}

#[test]
fn a_permit_held_through_a_whole_era_is_reported_once_however_many_others_come_and_go() {
    let pool = leased(9);
    let (mut passing, mut reported) = (pool.try_begin(&NOW).unwrap(), Vec::new());
    let mut leaked = vec![pool.try_begin(&NOW).unwrap()];
    for era in 0..8 {
        reported.push(pool.semaphore.count_long_holds());
        pool.release(std::mem::replace(&mut passing, pool.try_begin(&NOW).unwrap()), &NOW);
        if era == 3 {
            pool.release(leaked.remove(0), &NOW);
            leaked.extend([(); 2].map(|()| pool.try_begin(&NOW).unwrap()));
        }
    }
    assert_eq!(reported, [0, 1, 0, 0, 0, 2, 0, 0]);
}

#[test]
fn a_pool_that_nobody_holds_leaves_only_its_counts_behind() {
    let default = leased(0);
    let (group, name) = (&default.group, SlotName::unchecked("class", "key"));
    let pool = group.pool(&name);
    assert!(Arc::ptr_eq(&pool, &group.pool(&name)));
    pool.semaphore.allow(1);
    pool.release(pool.try_begin(&NOW).unwrap(), &NOW);
    drop(pool);
    assert_eq!((group.pools().len(), group.totals(|_| true)["class"].admitted), (1, 1));
}

#[test]
fn calls_beyond_an_outage_cap_see_for_themselves_that_their_lease_is_lost() {
    let pool = leased(5);
    pool.group.outage.set_calls(2);
    pool.group.guard.loss.set_lost_at(Moment(150));
    let calls = [(); 5].map(|()| pool.try_begin(&NOW).unwrap());
    let lost_at = |time| calls.each_ref().map(|call| pool.is_lost(call.call_id(), &Moment(time)));
    assert_eq!(lost_at(149), [false; 5]);
    assert_eq!([lost_at(150), lost_at(151)], [[false, false, true, true, true]; 2]);
}
