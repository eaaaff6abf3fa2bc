//! loom models of the pool's races. The pool's own source is compiled here again, on loom's atomics and lock.

#[path = "../src/pool/mod.rs"]
#[expect(dead_code, unused_imports, reason = "the models use only the parts that race")]
mod pool;

mod sync {
    pub use loom::sync::{atomic::*, *};
}

use std::{
    sync::atomic::Ordering::SeqCst,
    task::{Poll, Wake, Waker},
};

use fleetcap_agent::clock;
use fleetcap_proto::Moment;
use loom::thread;

use pool::{Pool, Standing};
use sync::{Arc, AtomicBool};

const NOW: Moment = Moment(1);

fn leased(permits: u32) -> Arc<Pool> {
    let pool = Pool::new(|| ());
    pool.set_lost_at(Moment::NEVER);
    pool.set_standing(Standing::Leased, Moment::NEVER);
    pool.allow(permits);
    Arc::new(pool)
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
        let [first, second] = [(); 2].map(|()| pool.wait(NOW, 0).unwrap());
        let canceller = in_thread(&pool, move |pool| pool.leave(&first));
        pool.allow(1);
        canceller.join().unwrap();
        assert!(matches!(pool.poll_place(&second, NOW, Waker::noop()), Poll::Ready(Ok(_))));
        assert_eq!((pool.in_flight(), pool.waiting()), (1, (0, false)));
    });
}

#[test]
fn a_caller_that_starts_waiting_during_a_release_is_served_or_woken() {
    struct Woken(AtomicBool);
    impl Wake for Woken {
        fn wake(self: std::sync::Arc<Self>) {
            self.0.store(true, SeqCst);
        }
    }
    loom::model(|| {
        let pool = leased(1);
        let ticket = pool.try_acquire(&NOW).unwrap();
        let releaser = in_thread(&pool, move |pool| pool.release(&ticket, &NOW));
        let woken = std::sync::Arc::new(Woken(AtomicBool::new(false)));
        let place = pool.wait(NOW, 0).unwrap();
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
        pool.lose_calls();
        assert!(caller.join().unwrap().ok().is_none_or(|ticket| pool.is_lost(&ticket, &NOW)));
    });
}
