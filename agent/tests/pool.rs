//! The pool, from one thread.

use std::task::{Poll, Waker};

use fleetcap_agent::pool::{Place, Pool, Refusal, Standing};
use fleetcap_proto::Moment;

const NOW: Moment = Moment(10);
const DEADLINE: Moment = Moment(100);

fn leased(permits: u32) -> Pool {
    let pool = Pool::new(|| ());
    pool.set_lost_at(Moment(150));
    pool.set_standing(Standing::Leased, DEADLINE);
    pool.allow(permits);
    pool
}

fn poll(pool: &Pool, place: &Place, now: Moment) -> Poll<Result<(), Refusal>> {
    pool.poll_place(place, now, Waker::noop()).map_ok(drop)
}

#[test]
fn nothing_is_admitted_from_the_deadline_on_even_if_no_timer_has_run() {
    let pool = leased(2);
    let ticket = pool.try_acquire(&Moment(99)).unwrap();
    assert_eq!(pool.try_acquire(&DEADLINE).unwrap_err(), Refusal::NoLease);
    assert!(!pool.is_lost(&ticket, &Moment(149)) && pool.is_lost(&ticket, &Moment(150)));
}

#[test]
fn a_released_permit_goes_to_the_first_waiter_and_not_to_a_newcomer() {
    let pool = leased(1);
    let ticket = pool.try_acquire(&NOW).unwrap();
    let [first, second] = [(); 2].map(|()| pool.wait(NOW, 0).unwrap());
    pool.release(&ticket, &NOW);
    assert_eq!(pool.try_acquire(&NOW).unwrap_err(), Refusal::Full);
    assert_eq!(poll(&pool, &second, NOW), Poll::Pending);
    assert_eq!(poll(&pool, &first, NOW), Poll::Ready(Ok(())));
}

#[test]
fn a_waiter_that_wakes_after_the_deadline_is_refused_and_leaks_nothing() {
    let pool = leased(0);
    let place = pool.wait(NOW, 0).unwrap();
    pool.allow(1);
    assert_eq!(poll(&pool, &place, DEADLINE), Poll::Ready(Err(Refusal::NoLease)));
    assert_eq!(pool.in_flight(), 0);
}

#[test]
fn a_permit_set_aside_under_a_lost_lease_is_not_used_under_the_next() {
    let pool = leased(0);
    let place = pool.wait(NOW, 0).unwrap();
    pool.allow(1);
    pool.allow(0);
    pool.lose_calls();
    assert_eq!(poll(&pool, &place, NOW), Poll::Ready(Err(Refusal::NoLease)));
}

#[test]
fn saturation_refuses_borrowers_and_spares_the_queue() {
    let pool = leased(0);
    let [queued, borrower] = [(); 2].map(|()| pool.wait(NOW, 1).unwrap());
    pool.keep_quiet(DEADLINE);
    assert_eq!(poll(&pool, &queued, NOW), Poll::Pending);
    assert_eq!(poll(&pool, &borrower, NOW), Poll::Ready(Err(Refusal::Full)));
    assert_eq!(pool.wait(NOW, 1).unwrap_err(), Refusal::Full);
}

#[test]
fn admissions_are_counted_past_the_bits_that_the_word_has_for_them() {
    let pool = leased(1);
    for _ in 0..5_000_000 {
        pool.release(&pool.try_acquire(&NOW).unwrap(), &NOW);
    }
    assert_eq!((pool.admitted(), pool.in_flight(), pool.idle()), (5_000_000, 0, 1));
}
