//! A first-come semaphore whose size can change. It knows nothing of leases.
//!
//! Acquire is a compare-and-swap, and release is one subtraction. Neither takes a lock unless someone is waiting.

use std::{sync::atomic::Ordering::*, task::Waker};

use fleetcap_proto::Moment;

use super::{
    Held, Refusal, Taken,
    ages::Ages,
    queue::{Front, Kind, Place, Queue, ShadowCounts, Waiting},
    word::{ODD_ERA, ONE_ADMISSION, ONE_PERMIT, WAITERS, Word},
};
use crate::sync::{AtomicU32, AtomicU64, Mutex, MutexGuard};

/// How often the admissions in the word are carried over, well before they can wrap.
const CARRY: u64 = 1 << 16;
/// These set the numbers of the permits that were waited for, or taken slowly, apart from those that the word counts.
const WAITED: u32 = 1 << 31;
const SLOW: u32 = 1 << 29;

pub struct Semaphore {
    word: OwnCacheLine<AtomicU64>,
    ages: Ages,
    admissions_carried: AtomicU64,
    /// Those that the word does not count, apart from callers that waited.
    slow_admissions: AtomicU64,
    /// The permits in use beyond the first of each call.
    further_permits: AtomicU32,
    /// The word's flag is set exactly while someone is in line.
    queue: Mutex<Queue>,
}

/// Keeps the fields that are only read out of the line that threads fight over.
#[repr(align(128))]
struct OwnCacheLine<T>(T);

impl Semaphore {
    pub(super) fn new() -> Self {
        let (word, queue) = (OwnCacheLine(AtomicU64::new(0)), Mutex::new(Queue::default()));
        let (admissions_carried, slow_admissions) = (AtomicU64::new(0), AtomicU64::new(0));
        Self {
            word,
            ages: Ages::new(),
            admissions_carried,
            slow_admissions,
            further_permits: AtomicU32::new(0),
            queue,
        }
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
        let remove = |word| Some(Word(word).without_permits(permits).0);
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

    /// How many calls have those permits. It is too high while one that has several is taking or releasing them.
    pub fn calls(&self) -> u32 {
        let in_flight = self.in_flight();
        in_flight.saturating_sub(self.further_permits.load(Acquire)).max(in_flight.min(1))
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

    /// How many permits those still hold.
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

    /// While it is wide, a call can take many permits, and [`Self::try_acquire`] fails.
    pub(super) fn set_wide(&self, is_wide: bool) {
        let carried = self.admissions_carried.load(Acquire);
        let change =
            |word| Some(if is_wide { Word(word).widened() } else { Word(word).narrowed(carried) }?.0);
        if let (Ok(before), true) = (self.word.0.fetch_update(AcqRel, Acquire, change), is_wide) {
            self.slow_admissions.fetch_add(Word(before).admissions() % CARRY, Release);
        }
    }

    /// Takes an idle permit, unless someone is waiting for it.
    #[inline]
    pub(super) fn try_acquire(&self) -> Option<Held> {
        let admit = |word| Word(word).admits_plainly().then(|| word.wrapping_add(ONE_PERMIT + ONE_ADMISSION));
        let era = self.ages.era();
        let before = Word(self.word.0.fetch_update(AcqRel, Relaxed, admit).ok()?);
        if before.admissions() % CARRY == CARRY - 1 {
            self.admissions_carried.fetch_add(CARRY, Release);
        }
        Some(Held::new(before.era(era), before.admissions() as u32))
    }

    /// Takes all these permits or none, unless someone is waiting.
    pub(super) fn take(&self, permits: u32) -> Option<Taken> {
        self.take_if(
            permits,
            || self.next_slow_number(),
            |word| !word.has_waiters() && word.idle() >= permits,
        )
    }

    /// Counts a call beyond what is allowed, unless someone is waiting.
    pub(super) fn take_regardless(&self, permits: u32) -> Option<Taken> {
        self.take_if(permits, || self.next_slow_number(), |word| !word.has_waiters())
    }

    /// Likewise, for the first in line. Wake whom it gives, and then call [`Self::serve_waiters`].
    pub(super) fn serve_first_regardless(&self) -> Option<Waker> {
        let mut queue = self.queue.lock();
        let (number, permits) = queue.first()?;
        queue.decide(number, Ok(self.take_if(permits, || number as u32 | WAITED, |_| true)?))
    }

    /// Returns the word as the release left it.
    #[inline]
    pub(crate) fn release(&self, held: Held) -> Word {
        self.free(&held, 1)
    }

    pub(super) fn release_all(&self, taken: Taken) -> Word {
        let permits = taken.permits;
        self.free(&self.detach(taken), permits)
    }

    /// For a call that keeps at least one of its permits. The caller must take them off `taken` before it releases that.
    pub(super) fn release_some(&self, taken: &Taken, permits: u32) -> Word {
        self.further_permits.fetch_sub(permits, AcqRel);
        self.free(&taken.first, permits)
    }

    /// Its permits stay in use, and no longer count as one call's.
    pub(super) fn detach(&self, Taken { first, permits }: Taken) -> Held {
        if permits > 1 {
            self.further_permits.fetch_sub(permits - 1, AcqRel);
        }
        first
    }

    /// `check` is told whether the queue has room, and says until when to wait. It runs under the lock, so whoever
    /// changes what it reads, and then refuses the waiters, misses none.
    pub(super) fn join(
        &self,
        now: Moment,
        kind: Kind,
        permits: u32,
        queue_limit: usize,
        check: impl FnOnce(bool) -> Result<Moment, Refusal>,
    ) -> Result<(Place, Moment), Refusal> {
        let mut queue = self.queue.lock();
        let until = check(queue.queued() < queue_limit)?;
        let place = queue.push(now, until, kind, permits, queue_limit);
        // A release from now on sees the flag, and one before now left its permit for `serve` to find.
        self.word.0.fetch_or(WAITERS, AcqRel);
        self.serve(queue, Vec::new());
        Ok((place, until))
    }

    pub(super) fn end_wait(&self, place: &Place, answer_by: Moment) {
        self.queue.lock().end_wait(place, answer_by);
    }

    pub(super) fn poll(&self, place: &mut Place, waker: &Waker) -> Option<Result<Taken, Refusal>> {
        self.queue.lock().poll(place, waker)
    }

    /// Gives the permits that had been set aside for the place, which must then be released.
    pub(super) fn leave(&self, place: Place) -> Option<Taken> {
        let mut queue = self.queue.lock();
        let taken = queue.leave(place);
        self.serve(queue, Vec::new());
        taken
    }

    /// `choose` gives the numbers of their places.
    pub(super) fn refuse(&self, refusal: Refusal, choose: impl FnOnce(&Queue) -> Vec<u64>) {
        let mut queue = self.queue.lock();
        let wakers =
            choose(&queue).into_iter().filter_map(|number| queue.decide(number, Err(refusal))).collect();
        self.serve(queue, wakers);
    }

    pub(super) fn take_unclaimed(&self) -> Vec<Taken> {
        std::mem::take(&mut self.queue.lock().unclaimed)
    }

    pub(super) fn shadows(&self) -> ShadowCounts {
        self.queue.lock().shadows
    }

    /// How many calls have taken permits without waiting.
    pub(super) fn admissions(&self) -> u64 {
        let carried = self.admissions_carried.load(Acquire);
        self.slow_admissions.load(Acquire) + self.load().admissions_since(carried)
    }

    #[cold]
    pub(super) fn serve_waiters(&self) {
        self.serve(self.queue.lock(), Vec::new());
    }

    /// Hands idle permits to the head of the line. Wakers run other people's code, so the lock is let go first.
    fn serve(&self, mut queue: MutexGuard<'_, Queue>, mut wakers: Vec<Waker>) {
        while let Some((number, permits)) = queue.first()
            && let Some(taken) =
                self.take_if(permits, || number as u32 | WAITED, |word| word.idle() >= permits)
        {
            wakers.extend(queue.decide(number, Ok(taken)));
        }
        wakers.extend(queue.fill());
        if queue.first().is_none() {
            self.word.0.fetch_and(!WAITERS, AcqRel);
        }
        drop(queue);
        wakers.into_iter().for_each(Waker::wake);
    }

    fn take_if(
        &self,
        permits: u32,
        number: impl FnOnce() -> u32,
        has_room: impl Fn(Word) -> bool,
    ) -> Option<Taken> {
        let era = self.ages.era();
        let take = |word| Some(Word(word).with_more_in_use(permits).filter(|_| has_room(Word(word)))?.0);
        let before = Word(self.word.0.fetch_update(AcqRel, Acquire, take).ok()?);
        if permits > 1 {
            self.further_permits.fetch_add(permits - 1, AcqRel);
        }
        Some(Taken { first: Held::new(before.era(era), number()), permits })
    }

    fn next_slow_number(&self) -> u32 {
        (self.slow_admissions.fetch_add(1, Relaxed) as u32 % SLOW) | SLOW
    }

    #[inline]
    fn free(&self, held: &Held, permits: u32) -> Word {
        let era = self.ages.era();
        let after = Word(self.word.0.fetch_sub(permits.into(), AcqRel) - u64::from(permits));
        self.ages.note_end(held.era(), after.era(era), permits);
        if after.has_waiters() {
            self.serve_waiters();
        }
        after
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
