//! loom models of the pool's races. The pool's own source is compiled here again, on loom's atomics and lock.

#[path = "../src/pool/mod.rs"]
#[expect(dead_code, unused_imports, reason = "the models use only the parts that race")]
mod pool;

mod sync {
    pub use loom::sync::{atomic::*, *};
}

use std::{
    sync::{Arc, atomic::Ordering::SeqCst},
    task::{Poll, Wake, Waker},
    time::Duration,
};

use fleetcap_agent::clock;
use fleetcap_proto::{Moment, SlotName};
use loom::thread;

use pool::{Gate, Patience, Pool, Standing, Waiting};
use sync::AtomicBool;

const NOW: Moment = Moment(1);
const BORROWER: Patience =
    Patience { borrow_wait: Duration::from_nanos(50), queue_limit: 0, max_wait: Duration::ZERO };

fn leased(permits: u32) -> Arc<Pool> {
    let pool = Gate::new("limit", |_| true).pool(&SlotName::default());
    pool.gate().set_lost_at(Moment::NEVER);
    pool.gate().set_standing(Standing::Leased, Moment::NEVER);
    pool.allow(permits);
    pool
}

fn in_thread<T: 'static>(pool: &Arc<Pool>, work: impl FnOnce(&Pool) -> T + 'static) -> thread::JoinHandle<T> {
    let pool = pool.clone();
    thread::spawn(move || work(&pool))
}

#[test]
fn a_permit_is_either_acquired_or_returned_and_never_both() {
    loom::model(|| {
        let pool = leased(2);
        let callers = [(); 2].map(|()| in_thread(&pool, |pool| pool.try_acquire(&NOW).is_ok()));
        pool.withdraw_idle(1, 0);
        let returned = 2 - pool.spoken_for();
        let acquired: u32 = callers.into_iter().map(|caller| u32::from(caller.join().unwrap())).sum();
        assert_eq!(acquired + returned, 2);
    });
}

#[test]
fn a_drained_permit_is_returned_at_once_or_its_release_rings_the_bell() {
    loom::model(|| {
        let pool = leased(1);
        let ticket = pool.try_acquire(&NOW).unwrap();
        let caller = in_thread(&pool, move |pool| pool.release(&ticket, &NOW));
        pool.withdraw(1);
        let returned_at_once = pool.spoken_for() == 0;
        caller.join().unwrap();
        assert!(returned_at_once || pool.answer_bell());
        assert_eq!(pool.spoken_for(), 0);
    });
}

#[test]
fn a_waiter_cancelled_as_its_permit_arrives_passes_it_on() {
    loom::model(|| {
        let pool = leased(0);
        let [first, second] = [(); 2].map(|()| pool.wait(NOW, BORROWER).unwrap());
        let canceller = in_thread(&pool, move |pool| pool.leave(&first));
        pool.allow(1);
        canceller.join().unwrap();
        assert!(matches!(pool.poll_place(&second, NOW, Waker::noop()), Poll::Ready(Ok(_))));
        assert_eq!((pool.in_flight(), pool.waiting()), (1, Waiting::default()));
    });
}

#[test]
fn a_caller_that_starts_waiting_during_a_release_is_served_or_woken() {
    struct Woken(AtomicBool);
    impl Wake for Woken {
        fn wake(self: Arc<Self>) {
            self.0.store(true, SeqCst);
        }
    }
    loom::model(|| {
        let pool = leased(1);
        let ticket = pool.try_acquire(&NOW).unwrap();
        let releaser = in_thread(&pool, move |pool| pool.release(&ticket, &NOW));
        let woken = Arc::new(Woken(AtomicBool::new(false)));
        let place = pool.wait(NOW, BORROWER).unwrap();
        let served = pool.poll_place(&place, NOW, &woken.clone().into()).is_ready();
        releaser.join().unwrap();
        assert!(served || woken.0.load(SeqCst));
        assert_eq!(pool.in_flight(), 1);
    });
}

#[test]
fn a_call_admitted_as_its_lease_ends_is_lost() {
    loom::model(|| {
        let pool = leased(1);
        let caller = in_thread(&pool, |pool| pool.try_acquire(&NOW));
        pool.allow(0);
        pool.gate().lose_calls();
        assert!(caller.join().unwrap().ok().is_none_or(|ticket| pool.is_lost(&ticket, &NOW)));
    });
}

#[test]
fn once_observing_is_off_every_call_that_it_let_through_is_counted() {
    loom::model(|| {
        let pool = leased(0);
        pool.gate().set_observing(true);
        let caller = in_thread(&pool, |pool| pool.admit_if_observing(NOW, BORROWER).is_some());
        pool.gate().set_observing(false);
        let counted = pool.gate().observed_calls();
        assert_eq!(counted, u64::from(caller.join().unwrap()));
    });
}

#[test]
fn an_observed_call_that_ends_as_its_shadow_gets_a_permit_leaks_nothing() {
    loom::model(|| {
        let pool = leased(0);
        pool.gate().set_observing(true);
        let ticket = pool.admit_if_observing(NOW, BORROWER).unwrap();
        let caller = in_thread(&pool, move |pool| pool.release(&ticket, &NOW));
        pool.allow(1);
        caller.join().unwrap();
        assert_eq!((pool.running(), pool.idle(), pool.gate().observed_calls()), (0, 1, 0));
    });
}

#[test]
fn a_call_that_crosses_the_end_of_an_era_is_never_taken_for_a_leak() {
    loom::model(|| {
        let pool = leased(1);
        let caller = in_thread(&pool, |pool| pool.release(&pool.try_acquire(&NOW).unwrap(), &NOW));
        let reported = pool.count_long_holds();
        caller.join().unwrap();
        assert_eq!([reported, pool.count_long_holds(), pool.count_long_holds()], [0; 3]);
    });
}
