//! Drives one slot's cooling with no leader.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use fleetcap_proto::{Moment, SlotName, Window};

use super::{COUNTS_PER_WINDOW, Cooling, FEW_BATCHES};
use crate::{
    admission::{Source, SpentPermits, Tickets},
    clock::Clock,
    pool::{LeaseStatus, Link, Links, Pool, PoolGroup},
};

const WINDOW: Window = Window { length: Duration::from_secs(1), margin: Duration::ZERO };

/// The time, and how far beyond its lead the cheap reading is, as the system's can be.
struct Coarse(Moment, Duration);

impl Clock for Coarse {
    const LEAD: Duration = Duration::from_millis(40);

    fn now(&self) -> Moment {
        self.0
    }

    fn now_at_most(&self) -> Moment {
        self.0 + Self::LEAD + self.1
    }
}

fn rate_with(permits: u32) -> (Arc<Pool>, Cooling) {
    let (pool, mut cooling) =
        (PoolGroup::new("limit", |_| true).pool(&SlotName::default()), Cooling::default());
    pool.group.set_window(Some(WINDOW));
    pool.group.set_status(LeaseStatus::Leased, Moment::NEVER);
    pool.group.guard.set_valid_until(Moment::NEVER);
    cooling.allow(permits, &pool);
    (pool, cooling)
}

fn assert_bounded(cooling: &Cooling, pool: &Pool, permits: u32, seed: u64) {
    assert!(cooling.spoken_for(pool) <= permits, "seed {seed}");
    assert!(cooling.batches.len() <= FEW_BATCHES + COUNTS_PER_WINDOW as usize + 2, "seed {seed}");
}

fn assert_none_is_lost(cooling: &mut Cooling, pool: &Pool, permits: u32, now: Moment, seed: u64) {
    cooling.allow(permits, pool);
    (1..5).for_each(|seconds| _ = cooling.keep_time(now + 2 * seconds * WINDOW.length, pool));
    assert_eq!((cooling.permits(), pool.semaphore.idle()), (0, permits), "seed {seed}");
}

#[test]
fn no_window_has_more_sends_than_permits_and_none_is_lost_in_few_batches() {
    for seed in 0..40 {
        let mut random = fastrand::Rng::with_seed(seed);
        let permits = 1 << random.u32(..10);
        let (pool, mut cooling) = rate_with(permits);
        let error = Duration::from_millis(seed % 2 * 10);
        pool.group.set_window(Some(Window { margin: 2 * error, ..WINDOW }));
        let (mut now, mut unsent, mut sends) = (Moment(1 << 40), Vec::new(), VecDeque::new());
        // The protocol's thread can be held up between reading the clock and acting.
        let mut read_at = None;
        for _ in 0..20_000 {
            now = now + Duration::from_micros(random.u64(1..1_000));
            let clock = Coarse(now, error);
            match random.u32(..1_000) {
                0 => cooling.withdraw(random.u32(..=permits), &pool),
                1 => cooling.allow_at_most(random.u32(..=permits), &pool),
                2..10 => cooling.allow(permits, &pool),
                10..300 => _ = read_at.replace(now).map(|read_at| cooling.keep_time(read_at, &pool)),
                300..600 if !unsent.is_empty() => {
                    let mut permit = unsent.swap_remove(random.usize(..unsent.len()));
                    sends.extend(pool.restart_cooling(&mut permit, &clock).is_ok().then_some(now));
                }
                600..800 => sends.extend(pool.try_begin(&clock).map(|_| now)),
                _ => unsent.extend(pool.try_begin(&clock).and_then(|ticket| pool.spent_permit(&ticket, 1))),
            }
            while sends.pop_front_if(|sent| *sent + WINDOW.length <= now).is_some() {}
            assert!(
                sends.len() as u32 <= cooling.spoken_for(&pool),
                "seed {seed}: a permit would be returned"
            );
            assert_bounded(&cooling, &pool, permits, seed);
        }
        assert_none_is_lost(&mut cooling, &pool, permits, now, seed);
    }
}

#[test]
fn a_rate_can_be_larger_than_the_semaphore_counts() {
    const PERMITS: u32 = 3_000_000;
    let ((pool, mut cooling), mut now, mut calls) = (rate_with(PERMITS), Moment(1 << 40), 0);
    for _ in 0..3 {
        while let Some(ticket) = pool.try_begin(&now) {
            pool.release(ticket, &now);
            calls += 1;
        }
        now = now + Duration::from_millis(1);
        cooling.keep_time(now, &pool);
        cooling.allow(PERMITS, &pool);
    }
    assert_eq!((calls, pool.in_use(), pool.running()), (PERMITS, PERMITS, 0));
}

#[test]
fn a_lease_is_closed_with_a_send_that_the_protocol_has_yet_to_hear_of() {
    let ((pool, mut cooling), began) = (rate_with(1), Moment(1 << 40));
    let mut permit = pool.spent_permit(&pool.try_begin(&began).unwrap(), 1).unwrap();
    (1..4).for_each(|nanos| _ = cooling.keep_time(Moment(began.0 + nanos), &pool));
    let sent = began + WINDOW.length / 2;
    pool.restart_cooling(&mut permit, &sent).unwrap();
    cooling.follow_corrections(&pool);
    assert_eq!(cooling.schedule(sent, 1, &pool), [(1, WINDOW.length)]);
}

fn counting_cost(permits: u32) -> (Source, Arc<Pool>, Cooling) {
    let (pool, cooling) = rate_with(permits);
    pool.group.set_max_cost(Some(permits));
    pool.group.set_links(Some(Arc::new(Links {
        version: 1,
        limits: vec![Link { group: None, classes: Vec::new() }],
    })));
    (Source::Leased { pool: pool.clone(), local_cap: None }, pool, cooling)
}

/// A call that has begun, and is never over.
struct Call {
    tickets: Tickets,
    spent: SpentPermits,
    sent_at: Moment,
    /// Less any refund.
    cost: u32,
    is_settled: bool,
}

#[test]
fn no_window_has_more_cost_than_permits_through_refunds_and_late_sends_and_none_is_lost() {
    for seed in 0..40 {
        let mut random = fastrand::Rng::with_seed(seed);
        let permits = 10 << random.u32(..14);
        let (source, pool, mut cooling) = counting_cost(permits);
        let (mut now, mut read_at, mut calls) = (Moment(1 << 40), None, VecDeque::<Call>::new());
        for _ in 0..5_000 {
            now = now + Duration::from_micros(random.u64(1..8_000));
            let any_call = random.usize(..calls.len().max(1));
            match (random.u32(..100), calls.get_mut(any_call)) {
                (..30, _) => _ = read_at.replace(now).map(|read_at| cooling.keep_time(read_at, &pool)),
                (30..32, _) => cooling.withdraw(random.u32(..=permits), &pool),
                (32..36, _) => cooling.allow(permits, &pool),
                (36..46, Some(call)) if !call.is_settled => {
                    (call.cost, call.is_settled) = (random.u32(..call.cost), true);
                    call.tickets.settle(now, call.cost);
                }
                (46..50, Some(call)) if !call.is_settled => {
                    call.sent_at = call.spent.restart_cooling(&now).map_or(call.sent_at, |()| now)
                }
                _ => {
                    let cost = random.u32(1..=permits / 5);
                    let Ok(tickets) = source.try_acquire(cost, now) else { continue };
                    let spent = tickets.spent(&source).unwrap();
                    calls.push_back(Call { tickets, spent, sent_at: now, cost, is_settled: false });
                }
            }
            while calls.pop_front_if(|call| call.sent_at + 2 * WINDOW.length <= now).is_some() {}
            let in_window = calls.iter().filter(|call| now < call.sent_at + WINDOW.length);
            assert!(in_window.map(|call| call.cost).sum::<u32>() <= cooling.spoken_for(&pool), "seed {seed}");
            assert_bounded(&cooling, &pool, permits, seed);
        }
        assert_none_is_lost(&mut cooling, &pool, permits, now, seed);
    }
}

#[test]
fn a_refund_from_before_a_new_lease_frees_none_of_its_permits() {
    let ((source, pool, mut cooling), now) = (counting_cost(10), Moment(1 << 40));
    let Ok(old) = source.try_acquire(10, now) else { panic!("it has the permits") };
    cooling.allow(0, &pool);
    cooling.forget(&pool);
    cooling.allow(10, &pool);
    assert!(source.try_acquire(10, now).is_ok());
    old.settle(now, 0);
    (1..4).for_each(|millis| _ = cooling.keep_time(now + Duration::from_millis(millis), &pool));
    assert_eq!((cooling.permits(), pool.semaphore.idle()), (10, 0));
}
