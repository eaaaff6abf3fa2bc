//! loom models of the pool's races. The pool's own source is compiled here again, on loom's atomics and lock.

#[path = "../src/pool/mod.rs"]
#[expect(dead_code, unused_imports, reason = "the models use only the parts that race")]
mod pool;

mod sync {
    pub use loom::sync::{MutexGuard, atomic::*};

    pub struct Mutex<T>(loom::sync::Mutex<T>);

    impl<T> Mutex<T> {
        pub fn new(value: T) -> Self {
            Self(loom::sync::Mutex::new(value))
        }

        pub fn lock(&self) -> MutexGuard<'_, T> {
            self.0.lock().unwrap()
        }
    }
}

use std::{
    sync::{Arc, atomic::Ordering::SeqCst},
    task::{Wake, Waker},
    time::Duration,
};

use fleetcap_agent::{clock, lock};
use fleetcap_proto::{Moment, SlotName, Window};
use loom::thread;

use pool::{LeaseStatus, Links, Mishap, Permits, Pool, PoolGroup, Turn, Waiting, Waits};
use sync::AtomicBool;

const NOW: Moment = Moment(1);
const BORROWER: Waits =
    Waits { borrow_wait: Some(Duration::from_nanos(50)), queue_limit: 0, max_wait: Duration::ZERO, cost: 1 };

fn leased(permits: u32) -> Arc<Pool> {
    let pool = PoolGroup::new("limit", |_| true).pool(&SlotName::default());
    pool.group.set_status(LeaseStatus::Leased, Moment::NEVER);
    pool.semaphore.allow(permits);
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
        let callers = [(); 2].map(|()| in_thread(&pool, |pool| pool.try_begin(&NOW).is_some()));
        pool.semaphore.withdraw_idle(1, 0);
        let returned = 2 - pool.semaphore.spoken_for();
        let acquired: u32 = callers.into_iter().map(|caller| u32::from(caller.join().unwrap())).sum();
        assert_eq!(acquired + returned, 2);
    });
}

#[test]
fn a_drained_permit_is_returned_at_once_or_its_release_notifies_the_protocol() {
    loom::model(|| {
        let pool = leased(1);
        let ticket = pool.try_begin(&NOW).unwrap();
        let caller = in_thread(&pool, move |pool| pool.release(ticket, &NOW));
        pool.semaphore.withdraw(1);
        let returned_at_once = pool.semaphore.spoken_for() == 0;
        caller.join().unwrap();
        assert!(returned_at_once || pool.take_notification());
        assert_eq!(pool.semaphore.spoken_for(), 0);
    });
}

#[test]
fn a_permit_that_may_not_be_reused_goes_to_a_waiter_or_back_and_the_protocol_hears_of_either() {
    loom::model(|| {
        let pool = leased(1);
        let (ticket, waiter) = (pool.try_begin(&NOW).unwrap(), pool.wait(NOW, BORROWER).unwrap());
        pool.take_notification();
        let caller = in_thread(&pool, move |pool| pool.release(ticket, &NOW));
        pool.semaphore.allow_at_most(0);
        let returned_at_once = pool.semaphore.spoken_for() == 0;
        caller.join().unwrap();
        let served = matches!(pool.poll(waiter, NOW, Waker::noop()), Turn::Served(_));
        assert!(!(returned_at_once && served) && pool.take_notification());
        assert_eq!(pool.semaphore.spoken_for(), u32::from(served));
    });
}

#[test]
fn a_borrower_that_gets_a_place_in_the_queue_as_it_is_refused_is_either_queued_or_refused() {
    loom::model(|| {
        let (pool, queuer) = (leased(0), Waits { queue_limit: 1, max_wait: Duration::MAX, ..BORROWER });
        let [first, second] = [(); 2].map(|()| pool.wait(NOW, queuer).unwrap());
        let canceller = in_thread(&pool, move |pool| pool.leave(first));
        pool.refuse_borrowers(1, 0, Moment::ZERO);
        canceller.join().unwrap();
        let waits = matches!(pool.poll(second, NOW, Waker::noop()), Turn::Waiting(it) if it.place.queued);
        let waiting = pool.semaphore.waiting();
        assert_eq!([waiting.callers, waiting.queued], [u32::from(waits); 2]);
    });
}

#[test]
fn a_waiter_cancelled_as_its_permit_arrives_passes_it_on() {
    loom::model(|| {
        let pool = leased(0);
        let [first, second] = [(); 2].map(|()| pool.wait(NOW, BORROWER).unwrap());
        let canceller = in_thread(&pool, move |pool| pool.leave(first));
        pool.semaphore.allow(1);
        canceller.join().unwrap();
        assert!(matches!(pool.poll(second, NOW, Waker::noop()), Turn::Served(_)));
        assert_eq!((pool.semaphore.in_flight(), pool.semaphore.waiting()), (1, Waiting::default()));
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
        let ticket = pool.try_begin(&NOW).unwrap();
        let releaser = in_thread(&pool, move |pool| pool.release(ticket, &NOW));
        let woken = Arc::new(Woken(AtomicBool::new(false)));
        let place = pool.wait(NOW, BORROWER).unwrap();
        let served = matches!(pool.poll(place, NOW, &woken.clone().into()), Turn::Served(_));
        releaser.join().unwrap();
        assert!(served || woken.0.load(SeqCst));
        assert_eq!(pool.semaphore.in_flight(), 1);
    });
}

#[test]
fn a_call_admitted_as_its_lease_ends_is_lost() {
    loom::model(|| {
        let pool = leased(1);
        let caller = in_thread(&pool, |pool| pool.try_begin(&NOW));
        pool.semaphore.allow(0);
        pool.group.guard.loss.lose_calls();
        assert!(caller.join().unwrap().is_none_or(|ticket| pool.is_lost(ticket.call_id(), &NOW)));
    });
}

#[test]
fn once_observing_is_off_every_call_that_it_let_through_is_counted() {
    loom::model(|| {
        let pool = leased(0);
        pool.group.set_observing(true);
        let caller = in_thread(&pool, |pool| pool.admit_without_permit(NOW, BORROWER).is_some());
        pool.group.set_observing(false);
        let counted = pool.group.observing.running_calls();
        assert_eq!(counted, u64::from(caller.join().unwrap()));
    });
}

#[test]
fn an_observed_call_that_ends_as_its_shadow_gets_a_permit_leaks_nothing() {
    loom::model(|| {
        let pool = leased(0);
        pool.group.set_observing(true);
        let ticket = pool.admit_without_permit(NOW, BORROWER).unwrap();
        let caller = in_thread(&pool, move |pool| pool.release(ticket, &NOW));
        pool.semaphore.allow(1);
        caller.join().unwrap();
        assert_eq!((pool.running(), pool.semaphore.idle(), pool.group.observing.running_calls()), (0, 1, 0));
    });
}

#[test]
fn a_call_that_crosses_the_end_of_an_era_is_never_taken_for_a_leak() {
    loom::model(|| {
        let pool = leased(1);
        let caller = in_thread(&pool, |pool| pool.release(pool.try_begin(&NOW).unwrap(), &NOW));
        let reported = pool.semaphore.count_long_holds();
        caller.join().unwrap();
        assert_eq!([reported, pool.semaphore.count_long_holds(), pool.semaphore.count_long_holds()], [0; 3]);
    });
}

#[test]
fn a_call_that_ends_while_the_running_ones_are_marked_is_not_left_marked() {
    loom::model(|| {
        let pool = leased(2);
        let (ending, lasting) = (pool.try_begin(&NOW).unwrap(), pool.try_begin(&NOW).unwrap());
        let caller = in_thread(&pool, |pool| pool.release(ending, &NOW));
        pool.semaphore.mark_calls();
        caller.join().unwrap();
        assert_eq!(pool.semaphore.marked_calls(), 1);
        pool.release(lasting, &NOW);
        assert_eq!(pool.semaphore.marked_calls(), 0);
    });
}

#[test]
fn two_keys_cannot_both_have_the_last_room_of_an_outage_cap() {
    loom::model(|| {
        let pool = leased(0);
        pool.group.outage.set_calls(1);
        pool.group.set_status(LeaseStatus::NoLease, Moment::ZERO);
        let other = pool.group.pool(&SlotName::unchecked("", "key"));
        let caller = in_thread(&other, |pool| pool.take(NOW, Waits::NONE));
        let here = pool.take(NOW, Waits::NONE);
        assert_ne!(caller.join().unwrap().is_ok(), here.is_ok());
    });
}

#[test]
fn no_call_begins_once_another_thread_has_heard_of_a_pause_and_a_queued_one_waits_on() {
    loom::model(|| {
        let (pool, queuer) = (leased(1), Waits { queue_limit: 1, max_wait: Duration::MAX, ..BORROWER });
        pool.group.pauses.configure(NOW, Duration::MAX, false);
        let (ticket, other) =
            (pool.try_begin(&NOW).unwrap(), pool.group.pool(&SlotName::unchecked("", "key")));
        let waiter = pool.wait(NOW, queuer).unwrap();
        // Its look at the pauses must not be remembered past one that begins meanwhile.
        let caller = in_thread(&pool, move |pool| (pool.release(ticket, &NOW), pool.paused_until(NOW)));
        other.record(NOW, NOW, Mishap::PushedBack(Duration::from_secs(1)));
        caller.join().unwrap();
        assert!(matches!(pool.poll(waiter, NOW, Waker::noop()), Turn::Waiting(it) if it.place.queued));
        assert!(pool.try_begin(&NOW).is_none() && pool.semaphore.spoken_for() == 0);
    });
}

#[test]
fn a_spent_permit_is_counted_or_still_taken_and_is_never_left_unwatched() {
    loom::model(|| {
        let pool = leased(2);
        pool.group.set_window(Some(Window::new(Duration::from_secs(1), None)));
        assert!(pool.try_begin(&NOW).is_some() && pool.take_notification());
        assert_eq!(pool.semaphore.remove_taken(pool.spending.take_uncounted()), 1);
        let caller = in_thread(&pool, |pool| pool.try_begin(&NOW).is_some());
        let counted = pool.spending.take_uncounted();
        pool.semaphore.remove_taken(counted);
        pool.semaphore.withdraw_idle(1, 0);
        let kept = counted + pool.semaphore.spoken_for();
        let has_spent = caller.join().unwrap();
        assert_eq!(kept, u32::from(has_spent));
        assert!(!has_spent || counted == 1 || pool.take_notification());
    });
}

fn counting_cost(permits: u32) -> Arc<Pool> {
    let pool = leased(0);
    pool.group.set_max_cost(Some(permits));
    pool.group.set_links(Some(Arc::new(Links { version: 1, limits: Vec::new() })));
    pool.semaphore.allow(permits);
    pool
}

#[test]
fn a_cost_is_taken_whole_or_not_at_all_while_idle_permits_are_returned() {
    loom::model(|| {
        let pool = counting_cost(5_000_000);
        let callers = [3_000_000, 2_000_000]
            .map(|cost| in_thread(&pool, move |pool| pool.try_acquire(NOW, cost).map_or(0, |_| cost)));
        pool.semaphore.withdraw_idle(1_000_000, 0);
        let returned = 5_000_000 - pool.semaphore.spoken_for();
        let taken: u32 = callers.into_iter().map(|caller| caller.join().unwrap()).sum();
        assert!(taken > 0 && taken + returned <= 5_000_000 && pool.semaphore.in_flight() == taken);
    });
}

#[test]
fn a_heavy_waiter_that_leaves_as_permits_come_back_lets_the_light_one_behind_it_in() {
    loom::model(|| {
        let pool = counting_cost(10);
        let running = pool.try_acquire(NOW, 6).unwrap();
        let [heavy, light] = [10, 4].map(|cost| pool.wait(NOW, Waits { cost, ..BORROWER }).unwrap());
        let canceller = in_thread(&pool, move |pool| pool.leave(heavy));
        pool.release(running, &NOW);
        canceller.join().unwrap();
        assert!(matches!(pool.poll(light, NOW, Waker::noop()), Turn::Served(_)));
        assert_eq!((pool.semaphore.in_flight(), pool.semaphore.calls()), (4, 1));
    });
}

#[test]
fn a_plain_call_that_races_a_new_link_is_kept_out_or_marked_and_its_permit_comes_back() {
    loom::model(|| {
        let pool = leased(2);
        let earlier = pool.try_begin(&NOW).unwrap();
        let caller = in_thread(&pool, |pool| (pool.release(earlier, &NOW), pool.try_begin(&NOW)).1);
        pool.group.set_links(Some(Arc::new(Links { version: 1, limits: Vec::new() })));
        pool.semaphore.mark_calls();
        let call = caller.join().unwrap();
        assert_eq!(pool.semaphore.marked_calls(), u32::from(call.is_some()));
        let admitted = 1 + u64::from(call.is_some());
        call.map(|call| pool.release(call, &NOW));
        assert_eq!((pool.semaphore.idle(), pool.admitted()), (2, admitted));
        pool.group.set_links(None);
        assert!(pool.try_begin(&NOW).is_some() && pool.admitted() == admitted + 1);
    });
}
