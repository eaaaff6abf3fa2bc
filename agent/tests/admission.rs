//! One caller's way to a permit, with the time given by the test.

use std::{
    pin::pin,
    sync::Arc,
    task::{Context, Waker},
    time::Duration,
};

use fleetcap_agent::{
    admission::{Admission, Source, Step, Tickets},
    pool::{LeaseStatus, Link, Links, LocalCap, Pool, PoolGroup, Refusal, Waits},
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

/// The link is taken first.
fn add_link(own: &Pool, link: &Pool) {
    let limits = [Some(link.group.clone()), None].map(|group| Link { group, classes: Vec::new() });
    own.group.set_links(Some(Arc::new(Links { version: 1, limits: limits.into() })));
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

#[test]
fn a_links_own_local_cap_applies_and_a_cancelled_caller_gives_back_all_that_it_had() {
    let ((own, source), (link, _)) = (leased(None), leased(None));
    link.group.set_local_cap(1);
    add_link(&own, &link);
    link.semaphore.allow(2);

    let mut first = Admission::new(&source, QUEUER, Moment::NEVER);
    assert_eq!((waits_until(&mut first, 0), link.semaphore.in_flight()), (500, 1));
    assert_eq!(outcome(&mut Admission::new(&source, BORROWER, Moment::NEVER), 0).unwrap_err(), Refusal::Full);
    drop(first);
    let local_room = link.group.local_cap().unwrap().semaphore.idle();
    assert_eq!(
        (link.semaphore.idle(), local_room, link.admitted(), own.semaphore.waiting().all()),
        (2, 1, 0, 0)
    );
}

#[test]
fn a_call_with_no_queue_has_one_borrows_wait_for_all_its_limits() {
    let ((own, source), (link, _)) = (leased(None), leased(None));
    add_link(&own, &link);
    let mut caller = Admission::new(&source, BORROWER, Moment::NEVER);
    assert_eq!(waits_until(&mut caller, 0), 50);
    link.semaphore.allow(1);
    assert_eq!(waits_until(&mut caller, 30), 50);
    assert_eq!((outcome(&mut caller, 50).unwrap_err(), link.semaphore.idle()), (Refusal::NoAnswer, 1));
}

#[test]
fn a_waiter_does_not_outstay_its_wait_for_the_lease_of_a_new_link() {
    let ((own, source), link) = (leased(None), starting());
    own.group.guard.set_valid_until(Moment::NEVER);
    let mut caller = Admission::new(&source, QUEUER, Moment::NEVER);
    assert_eq!(waits_until(&mut caller, 0), 500);
    add_link(&own, &link);
    assert_eq!(waits_until(&mut caller, 100), 500);
    assert_eq!(outcome(&mut caller, 500).unwrap_err(), Refusal::NoLease);
}

#[test]
fn a_call_with_no_wait_at_all_asks_for_every_limit_that_it_lacks() {
    let ((own, source), (link, _)) = (leased(None), leased(None));
    add_link(&own, &link);
    assert_eq!(
        outcome(&mut Admission::new(&source, Waits::NONE, Moment::NEVER), 0).unwrap_err(),
        Refusal::Full
    );
    assert_eq!([link, own].map(|pool| pool.take_unattended_misses()), [1, 1]);
}

#[test]
fn a_permit_is_wanted_when_that_of_any_of_its_caps_is() {
    let ((own, source), (link, _)) = (leased(None), leased(None));
    add_link(&own, &link);
    let context = &mut Context::from_waker(Waker::noop());
    for pool in [link, own] {
        let mut wanted = pin!(source.until_wanted());
        assert!(wanted.as_mut().poll(context).is_pending());
        pool.listeners.tell(1);
        assert!(wanted.poll(context).is_ready());
    }
}

#[test]
fn a_waiter_that_skipped_a_link_takes_it_after_all_once_that_has_a_lease() {
    // Its own lease has lapsed, and still admits calls, as under `hold`.
    let ((own, source), link) = (leased(None), starting());
    link.group.set_status(LeaseStatus::NoLease, Moment::ZERO);
    add_link(&own, &link);
    let mut caller = Admission::new(&source, QUEUER, Moment::NEVER);
    waits_until(&mut caller, 0);
    link.group.set_status(LeaseStatus::Leased, Moment::NEVER);
    own.semaphore.allow(1);
    waits_until(&mut caller, 10);
    assert_eq!((link.semaphore.waiting().all(), own.semaphore.idle()), (1, 1));
}

#[test]
fn an_observed_caller_with_an_outage_cap_begins_after_its_wait_for_a_link() {
    let ((own, source), (link, _)) = (leased(None), leased(None));
    own.semaphore.allow(1);
    let _beyond_the_permits = source.take_idle(&Moment(0)).unwrap();
    own.semaphore.allow(0);
    own.group.guard.set_valid_until(Moment::NEVER);
    own.group.outage.set_calls(1);
    own.group.set_observing(true);
    let limits = [None, Some(link.group.clone())].map(|group| Link { group, classes: Vec::new() });
    own.group.set_links(Some(Arc::new(Links { version: 1, limits: limits.into() })));

    // If it started again, it would pass the link's permit to the other, which would pass it back.
    let mut callers =
        [(); 2].map(|()| Admission::new(&source, Waits { queue_limit: 2, ..QUEUER }, Moment::NEVER));
    callers.iter_mut().for_each(|caller| _ = waits_until(caller, 0));
    link.semaphore.allow(1);
    assert!(outcome(&mut callers[0], 1).is_ok());
}
