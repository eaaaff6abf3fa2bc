//! A first-come semaphore whose size can change. It knows nothing of leases.
//!
//! Acquire is a compare-and-swap, and release is one subtraction. Neither takes a lock unless someone is waiting.

use std::{num::NonZeroU64, sync::atomic::Ordering::*, task::Waker};

use fleetcap_proto::Moment;

use super::{
    Refusal,
    ages::Ages,
    queue::{Front, Kind, Place, Queue, ShadowCounts, Waiting},
    word::{ODD_ERA, ONE_ADMISSION, ONE_CALL, WAITERS, Word},
};
use crate::sync::{AtomicU64, Mutex, MutexGuard};

/// How often the admissions in the word are carried over, well before they can wrap.
const CARRY: u64 = 1 << 16;
/// Sets the numbers of the permits that were waited for apart from those that the word counts.
const WAITED: u32 = 1 << 31;
const NEVER_ZERO: NonZeroU64 = NonZeroU64::new(1 << 62).unwrap();

pub struct Semaphore {
    word: OwnCacheLine<AtomicU64>,
    ages: Ages,
    admissions_carried: AtomicU64,
    /// The word's flag is set exactly while someone is in line.
    queue: Mutex<Queue>,
}

/// Keeps the fields that are only read out of the line that threads fight over.
#[repr(align(128))]
struct OwnCacheLine<T>(T);

/// One permit: its number in the high half, and its era below. Releasing it uses it up.
#[derive(Debug)]
#[must_use]
pub struct Held(NonZeroU64);

impl Held {
    #[inline]
    fn new(era: u32, number: u32) -> Self {
        Self(NEVER_ZERO | (u64::from(number) << 32 | u64::from(era)))
    }

    #[inline]
    fn era(&self) -> u32 {
        self.0.get() as u32
    }

    /// Differs from those of the million permits before it.
    pub(super) fn number(&self) -> u32 {
        (self.0.get() >> 32) as u32
    }
}

impl Semaphore {
    pub(super) fn new() -> Self {
        let (word, queue) = (OwnCacheLine(AtomicU64::new(0)), Mutex::new(Queue::default()));
        Self { word, ages: Ages::new(), admissions_carried: AtomicU64::new(0), queue }
    }

    pub fn allow(&self, calls: u32) {
        if self.change_allowed(|_| calls).has_waiters() {
            self.serve_waiters();
        }
    }

    pub fn allow_at_most(&self, calls: u32) {
        self.change_allowed(|word| word.allowed().min(calls));
    }

    /// Stops admitting on up to `most` idle permits, leaving at least `keep` idle.
    pub fn withdraw_idle(&self, most: u32, keep: u32) {
        self.change_allowed(|word| word.allowed() - word.idle().saturating_sub(keep).min(most));
    }

    /// Stops admitting on permits, busy or not. Says on how many it was admitting.
    pub fn withdraw(&self, permits: u32) -> u32 {
        self.change_allowed(|word| word.allowed().saturating_sub(permits)).allowed().min(permits)
    }

    pub fn allow_more(&self, calls: u32) {
        if self.change_allowed(|word| word.allowed().saturating_add(calls)).has_waiters() {
            self.serve_waiters();
        }
    }

    /// Forgets permits that are taken and will never be released. Says on how many it was admitting.
    pub fn remove_taken(&self, permits: u32) -> u32 {
        let remove = |word| Some(Word(word).without_calls(permits).0);
        Word(self.word.0.fetch_update(AcqRel, Acquire, remove).unwrap_or_else(|word| word))
            .allowed()
            .min(permits)
    }

    /// How many permits are in use or may yet be. Calls are admitted only below what is allowed, so this
    /// cannot rise until [`Self::allow`] is called, and any permit beyond it is safe to return (R2). The calls of an
    /// outage cap raise it too, but need no permit.
    pub fn spoken_for(&self) -> u32 {
        let word = self.load();
        word.allowed().max(word.in_flight())
    }

    pub fn allowed(&self) -> u32 {
        self.load().allowed()
    }

    pub fn in_flight(&self) -> u32 {
        self.load().in_flight()
    }

    pub fn idle(&self) -> u32 {
        self.load().idle()
    }

    pub fn waiting(&self) -> Waiting {
        if self.load().has_waiters() { self.queue.lock().waiting() } else { Waiting::default() }
    }

    pub fn front(&self) -> Front {
        self.queue.lock().front()
    }

    /// Says how many permits have been held since this was last called, and were not reported then.
    ///
    /// Only one thread calls this and [`Self::mark_calls`].
    pub fn count_long_holds(&self) -> u32 {
        self.ages.count_long_holds(|| self.flip_era())
    }

    /// Marks the calls that are running now, in place of any earlier ones.
    pub fn mark_calls(&self) {
        self.ages.mark(|| self.flip_era());
    }

    /// How many of those are still running.
    pub fn marked_calls(&self) -> u32 {
        self.ages.marked()
    }

    pub fn refuse_all(&self, refusal: Refusal) {
        self.refuse(refusal, Queue::numbers);
    }

    /// Has everyone in line look again at whether to wait on.
    pub fn wake_all(&self) {
        let wakers = self.queue.lock().take_wakers();
        wakers.into_iter().for_each(Waker::wake);
    }

    /// Takes an idle permit, unless someone is waiting for it.
    #[inline]
    pub(super) fn try_acquire(&self) -> Option<Held> {
        self.acquire_if(|word| word.idle() > 0)
    }

    /// Counts a call beyond what is allowed, unless someone is waiting.
    pub(super) fn acquire_regardless(&self) -> Option<Held> {
        self.acquire_if(|_| true)
    }

    /// Likewise, for the first in line. Wake whom it gives, and then call [`Self::serve_waiters`].
    pub(super) fn serve_first_regardless(&self) -> Option<Waker> {
        let mut queue = self.queue.lock();
        let number = queue.first()?;
        queue.decide(number, Ok(self.take_for_waiter(number, |_| true)?))
    }

    #[inline]
    fn acquire_if(&self, has_room: impl Fn(Word) -> bool) -> Option<Held> {
        let admit = |word| {
            let admissible = has_room(Word(word)) && !Word(word).has_waiters();
            admissible.then(|| word.wrapping_add(ONE_CALL + ONE_ADMISSION))
        };
        let era = self.ages.era();
        let before = Word(self.word.0.fetch_update(AcqRel, Relaxed, admit).ok()?);
        if before.admissions() % CARRY == CARRY - 1 {
            self.admissions_carried.fetch_add(CARRY, Release);
        }
        Some(Held::new(before.era(era), before.admissions() as u32))
    }

    /// Returns the word as the release left it.
    #[inline]
    pub(crate) fn release(&self, held: Held) -> Word {
        let era = self.ages.era();
        let after = Word(self.word.0.fetch_sub(ONE_CALL, AcqRel) - ONE_CALL);
        self.ages.note_end(held.era(), after.era(era));
        if after.has_waiters() {
            self.serve_waiters();
        }
        after
    }

    /// `check` is told whether the queue has room, and says until when to wait. It runs under the lock, so whoever
    /// changes what it reads, and then refuses the waiters, misses none.
    pub(super) fn join(
        &self,
        now: Moment,
        kind: Kind,
        queue_limit: usize,
        check: impl FnOnce(bool) -> Result<Moment, Refusal>,
    ) -> Result<(Place, Moment), Refusal> {
        let mut queue = self.queue.lock();
        let until = check(queue.queued() < queue_limit)?;
        let place = queue.push(now, until, kind, queue_limit);
        // A release from now on sees the flag, and one before now left its permit for `serve` to find.
        self.word.0.fetch_or(WAITERS, AcqRel);
        self.serve(queue, Vec::new());
        Ok((place, until))
    }

    pub(super) fn end_wait(&self, place: &Place, answer_by: Moment) {
        self.queue.lock().end_wait(place, answer_by);
    }

    pub(super) fn poll(&self, place: &mut Place, waker: &Waker) -> Option<Result<Held, Refusal>> {
        self.queue.lock().poll(place, waker)
    }

    /// Gives the permit that had been set aside for the place, which must then be released.
    pub(super) fn leave(&self, place: Place) -> Option<Held> {
        let mut queue = self.queue.lock();
        let held = queue.leave(place);
        self.serve(queue, Vec::new());
        held
    }

    /// `choose` gives the numbers of their places.
    pub(super) fn refuse(&self, refusal: Refusal, choose: impl FnOnce(&Queue) -> Vec<u64>) {
        let mut queue = self.queue.lock();
        let wakers =
            choose(&queue).into_iter().filter_map(|number| queue.decide(number, Err(refusal))).collect();
        self.serve(queue, wakers);
    }

    pub(super) fn take_unclaimed(&self) -> Vec<Held> {
        std::mem::take(&mut self.queue.lock().unclaimed)
    }

    pub(super) fn shadows(&self) -> ShadowCounts {
        self.queue.lock().shadows
    }

    /// How many permits [`Self::try_acquire`] has given.
    pub(super) fn admissions(&self) -> u64 {
        let carried = self.admissions_carried.load(Acquire);
        self.load().admissions_since(carried)
    }

    #[cold]
    pub(super) fn serve_waiters(&self) {
        self.serve(self.queue.lock(), Vec::new());
    }

    /// Hands idle permits to the head of the line. Wakers run other people's code, so the lock is let go first.
    fn serve(&self, mut queue: MutexGuard<'_, Queue>, mut wakers: Vec<Waker>) {
        while let Some(number) = queue.first()
            && let Some(held) = self.take_for_waiter(number, |word| word.idle() > 0)
        {
            wakers.extend(queue.decide(number, Ok(held)));
        }
        wakers.extend(queue.fill());
        if queue.first().is_none() {
            self.word.0.fetch_and(!WAITERS, AcqRel);
        }
        drop(queue);
        wakers.into_iter().for_each(Waker::wake);
    }

    fn take_for_waiter(&self, number: u64, has_room: impl Fn(Word) -> bool) -> Option<Held> {
        let era = self.ages.era();
        let take = |word| has_room(Word(word)).then(|| word + ONE_CALL);
        let before = Word(self.word.0.fetch_update(AcqRel, Acquire, take).ok()?);
        Some(Held::new(before.era(era), number as u32 | WAITED))
    }

    fn flip_era(&self) -> u32 {
        Word(self.word.0.fetch_xor(ODD_ERA, AcqRel)).in_flight()
    }

    fn load(&self) -> Word {
        Word(self.word.0.load(Acquire))
    }

    /// Returns the word as it was.
    fn change_allowed(&self, allowed: impl Fn(Word) -> u32) -> Word {
        let change = |word| Some(Word(word).with_allowed(allowed(Word(word))).0);
        Word(self.word.0.fetch_update(AcqRel, Acquire, change).unwrap_or_else(|word| word))
    }
}
