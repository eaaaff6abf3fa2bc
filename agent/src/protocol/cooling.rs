//! One slot's spent permits, from when they are counted until they have cooled.
//!
//! They are kept outside the semaphore, so a rate can be far larger than that can count. Whatever the leader says of a
//! slot's permits means both parts, so it passes through here. On a limit that is no rate, this part is empty.

use std::{collections::VecDeque, time::Duration};

use fleetcap_proto::Moment;

use crate::pool::{Correction, CorrectionKind, Pool};

/// A busy slot counts this often in a window, which makes a permit cool for up to that part of it too long.
const COUNTS_PER_WINDOW: u32 = 64;
/// With fewer batches than this, each permit is counted at once.
const FEW_BATCHES: usize = 16;
/// Time enough for the clock to be read again.
const AT_ONCE: Duration = Duration::from_nanos(1);

#[derive(Default)]
pub struct Cooling {
    /// When each began to cool, oldest first.
    batches: VecDeque<(Moment, u32)>,
    /// Those last counted. The time given with that count was read before it, so they cool from the next.
    untimed: u32,
    counted_at: Moment,
    /// Those that must cool from the start. They join the next count.
    restarted: u32,
    /// Those that were refunded before they were counted.
    refunded: u32,
    /// When the last batch that has cooled began to.
    cooled_through: Moment,
    /// When to count again. `None` while the pool would notify.
    count_at: Option<Moment>,
    permits: u32,
    /// How many of them go back to the leader as they cool. The semaphore allows nothing while there are any.
    owed: u32,
}

impl Cooling {
    pub fn permits(&self) -> u32 {
        self.permits
    }

    /// Counts what has been spent, and lets what has cooled or been refunded be used. Says whether there was any.
    ///
    /// `now` must have been read since the last call.
    pub fn keep_time(&mut self, now: Moment, pool: &Pool) -> bool {
        let (time, before) = (cooling_time(pool), self.permits);
        if self.untimed > 0 && now > self.counted_at {
            self.batches.push_back((now, std::mem::take(&mut self.untimed)));
        }
        self.follow_corrections(pool);
        while let Some((began, permits)) = self.batches.pop_front_if(|(began, _)| now >= *began + time) {
            self.cooled_through = began;
            self.free(permits, pool);
        }
        let has_freed = self.permits < before;
        pool.spend_unclaimed();
        let is_due = self.count_at.is_none_or(|at| now >= at.min(self.counted_at + time / COUNTS_PER_WINDOW));
        let has_refunded = is_due && self.refunded > 0;
        if is_due {
            self.count(now, pool);
        }
        has_freed || has_refunded
    }

    pub fn next_timeout(&self, pool: &Pool) -> Moment {
        let timing = (self.untimed > 0).then_some(self.counted_at + AT_ONCE);
        let first = self.batches.front().map(|(began, _)| *began + cooling_time(pool));
        [timing, self.count_at, first].into_iter().flatten().min().unwrap_or(Moment::NEVER)
    }

    /// When the first has cooled.
    pub fn first_due(&self, pool: &Pool) -> Option<Moment> {
        let began = self.batches.iter().find(|(_, permits)| *permits > 0).map(|(began, _)| *began);
        Some(began.or((self.permits > 0).then_some(self.counted_at))? + cooling_time(pool))
    }

    pub fn count(&mut self, now: Moment, pool: &Pool) {
        let spent = pool.spending.take_uncounted();
        self.permits += spent;
        pool.spending.show_cooling(self.permits);
        self.owed += spent - pool.semaphore.remove_taken(spent);
        let refunded = std::mem::take(&mut self.refunded).min(spent);
        self.free(refunded, pool);
        let counted = spent - refunded + std::mem::take(&mut self.restarted);
        let is_busy = self.batches.len() >= FEW_BATCHES;
        let interval = if is_busy { cooling_time(pool) / COUNTS_PER_WINDOW } else { Duration::ZERO };
        self.count_at = (spent + counted > 0).then_some(now + interval.max(AT_ONCE));
        if counted > 0 {
            (self.untimed, self.counted_at) = (self.untimed + counted, now);
        }
    }

    /// How much longer all that has been counted cools, in at most so many batches.
    pub fn schedule(&self, now: Moment, most: usize, pool: &Pool) -> Vec<(u32, Duration)> {
        let time = cooling_time(pool);
        let timed = self.batches.iter().map(|(began, permits)| (*permits, (*began + time).since(now)));
        let all: Vec<_> =
            timed.chain([(self.untimed + self.restarted, time)]).filter(|it| it.0 > 0).collect();
        let join = |run: &[(u32, Duration)]| (run.iter().map(|it| it.0).sum(), run[run.len() - 1].1);
        all.chunks(all.len().div_ceil(most).max(1)).map(join).collect()
    }

    /// R6: the permits are gone, and the leader has waited for them to cool.
    pub fn forget(&mut self, pool: &Pool) {
        self.count(Moment::ZERO, pool);
        *self = Self { count_at: self.count_at, ..Self::default() };
        pool.spending.show_cooling(0);
        pool.spending.end_lease();
    }

    /// These four do what the semaphore's own do, over both parts.
    pub fn allow(&mut self, permits: u32, pool: &Pool) {
        self.owed = self.permits.saturating_sub(permits);
        pool.semaphore.allow(permits.saturating_sub(self.permits));
    }

    pub fn allow_at_most(&mut self, permits: u32, pool: &Pool) {
        self.owed = self.owed.max(self.permits.saturating_sub(permits));
        pool.semaphore.allow_at_most(permits.saturating_sub(self.permits));
    }

    pub fn withdraw(&mut self, permits: u32, pool: &Pool) {
        self.owed = self.owed.saturating_add(permits - pool.semaphore.withdraw(permits)).min(self.permits);
    }

    pub fn spoken_for(&self, pool: &Pool) -> u32 {
        pool.semaphore.spoken_for() + self.permits
    }

    pub fn follow_corrections(&mut self, pool: &Pool) {
        for Correction { spent_at, permits, kind } in pool.spending.take_corrections() {
            match kind {
                // The rest of the call's own are still untimed.
                CorrectionKind::Restart => self.restarted += self.take_from_batches(spent_at, permits),
                // Once the call's own batch may have cooled, a refund would free the permits of a later call.
                CorrectionKind::Refund(lease)
                    if lease == pool.spending.lease() && spent_at > self.cooled_through =>
                {
                    self.refund(spent_at, permits, pool)
                }
                CorrectionKind::Refund(_) => {}
            }
        }
    }

    fn refund(&mut self, spent_at: Moment, permits: u32, pool: &Pool) {
        let mut left = permits - self.take_from_batches(spent_at, permits);
        for later in [&mut self.untimed, &mut self.restarted] {
            left -= take_up_to(left, later);
        }
        self.refunded += left;
        self.free(permits - left, pool);
    }

    /// Permits are alike, so any that are no later than the call's own will do. Says how many there were.
    fn take_from_batches(&mut self, spent_at: Moment, permits: u32) -> u32 {
        let batches = self.batches.iter_mut().filter(|(began, _)| *began >= spent_at);
        batches.fold(0, |taken, (_, left)| taken + take_up_to(permits - taken, left))
    }

    /// They have been taken out of their batches.
    fn free(&mut self, permits: u32, pool: &Pool) {
        if permits > 0 {
            self.permits -= permits;
            pool.spending.show_cooling(self.permits);
            pool.semaphore.allow_more(permits - take_up_to(permits, &mut self.owed));
        }
    }
}

fn take_up_to(most: u32, from: &mut u32) -> u32 {
    let taken = most.min(*from);
    *from -= taken;
    taken
}

fn cooling_time(pool: &Pool) -> Duration {
    pool.group.guard.window().map_or(Duration::ZERO, |window| window.cooling())
}

#[cfg(test)]
mod tests;
