//! One caller's way to a permit, with the time given by the test.

use std::{sync::Arc, task::Waker, time::Duration};

use fleetcap_agent::{
    admission::{Admission, Source, Step, Tickets},
    pool::{LeaseStatus, LocalCap, Pool, PoolGroup, Refusal, Waits},
};
use fleetcap_proto::{Moment, SlotName};

const BORROWER: Waits =
    Waits { borrow_wait: Some(Duration::from_nanos(50)), queue_limit: 0, max_wait: Duration::ZERO, cost: 1 };
const QUEUER: Waits = Waits { queue_limit: 1, max_wait: Duration::from_nanos(500), ..BORROWER };

fn starting() -> Arc<Pool> {
    PoolGroup::new("limit", |_| true).pool(&SlotName::default())
}

fn leased(local_cap: Option<u32>) -> (Arc<Pool>, Source) {
    let pool = starting();
    pool.group.set_status(LeaseStatus::Leased, Moment::NEVER);
    (pool.clone(), Source::Leased { pool, local_cap: local_cap.map(|cap| Arc::new(LocalCap::new(cap))) })
}

fn waits_until(admission: &mut Admission<&Source>, now: u64) -> u64 {
    let Step::WaitUntil(until) = admission.poll(Moment(now), Waker::noop()) else {
        panic!("it does not wait")
    };
    until.0
}

fn outcome(admission: &mut Admission<&Source>, now: u64) -> Result<Tickets, Refusal> {
    match admission.poll(Moment(now), Waker::noop()) {
        Step::Admitted(tickets) => Ok(tickets),
        Step::Refused(refused) => Err(refused.refusal),
        Step::WaitUntil(until) => panic!("it waits until {until:?}"),
    }
}

#[test]
fn each_wait_ends_on_time_with_its_own_reason_and_leaves_nobody_in_line() {
    let (pool, source) = leased(None);
    let mut callers = [
        (QUEUER, Moment::NEVER, 500, Refusal::WaitTimeout),
        (QUEUER, Moment::NEVER, 50, Refusal::NoAnswer),
        (BORROWER, Moment::NEVER, 50, Refusal::NoAnswer),
        (BORROWER, Moment(20), 20, Refusal::Deadline),
    ]
    .map(|(waits, give_up_at, end, refusal)| (Admission::new(&source, waits, give_up_at), end, refusal));
    callers.iter_mut().for_each(|(caller, end, _)| assert_eq!(waits_until(caller, 0), *end));
    for (caller, end, refusal) in callers.iter_mut().rev() {
        assert_eq!(waits_until(caller, *end - 1), *end);
        assert_eq!(outcome(caller, *end).unwrap_err(), *refusal);
    }
    assert_eq!(pool.semaphore.waiting().all(), 0);
}

#[test]
fn a_call_with_no_time_left_takes_no_permit_and_one_with_some_waits_for_the_first_lease() {
    let pool = starting();
    pool.semaphore.allow(1);
    let source = Source::Leased { pool: pool.clone(), local_cap: None };
    let mut early = Admission::new(&source, BORROWER, Moment(900));
    assert_eq!(waits_until(&mut early, 0), 900);
    pool.group.set_status(LeaseStatus::Leased, Moment::NEVER);
    assert_eq!(outcome(&mut Admission::new(&source, QUEUER, Moment(5)), 5).unwrap_err(), Refusal::Deadline);
    assert!(outcome(&mut early, 800).is_ok());
}

#[test]
fn a_long_wait_for_a_permit_frees_the_local_cap_and_the_call_then_needs_both() {
    for cancelled in [false, true] {
        let (pool, source) = leased(Some(1));
        let (cap, mut caller) = (source.local_cap().unwrap(), Admission::new(&source, QUEUER, Moment::NEVER));
        assert_eq!((waits_until(&mut caller, 0), cap.semaphore.idle()), (50, 0));
        assert_eq!((waits_until(&mut caller, 50), cap.semaphore.idle()), (500, 1));
        let other = cap.try_acquire(&Moment(60)).unwrap();
        pool.semaphore.allow(1);
        assert_eq!(waits_until(&mut caller, 100), 500, "the queue's wait covers both lines");
        cap.release(other, &Moment(200));
        if !cancelled {
            source.release(outcome(&mut caller, 200).unwrap(), &Moment(300));
        }
        drop(caller);
        assert_eq!((pool.semaphore.idle(), cap.semaphore.idle()), (1, 1));
    }
}

#[test]
fn a_waiter_is_let_through_when_its_limit_begins_to_observe() {
    let (pool, source) = leased(None);
    let mut caller = Admission::new(&source, QUEUER, Moment::NEVER);
    waits_until(&mut caller, 0);
    pool.group.set_observing(true);
    assert!(outcome(&mut caller, 1).is_ok() && pool.running() == 1);
}

#[test]
fn a_call_off_the_hot_path_is_timed_although_the_hot_path_has_just_timed_one() {
    let (pool, source) = leased(None);
    pool.semaphore.allow(2);
    assert!(source.take_idle(&Moment(40_000_000)).unwrap().is_timed());
    assert!(outcome(&mut Admission::new(&source, BORROWER, Moment::NEVER), 0).unwrap().is_timed());
}

#[test]
fn room_that_a_local_limit_set_aside_before_a_loss_is_not_used_after_it() {
    let cap = Arc::new(LocalCap::new(0));
    let source = Source::Local(cap.clone());
    let mut caller = Admission::new(&source, QUEUER, Moment::NEVER);
    waits_until(&mut caller, 0);
    cap.semaphore.allow(1);
    cap.loss.lose_calls();
    assert_eq!((outcome(&mut caller, 1).unwrap_err(), cap.semaphore.idle()), (Refusal::NoLease, 1));
}
