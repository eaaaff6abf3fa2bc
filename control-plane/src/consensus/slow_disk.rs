//! Notices that a leader's disk is much slower than its followers'.
//!
//! The followers can commit an entry without the leader, but raft-rs applies it only once the leader's own disk has it.
//! One entry at a time is timed on both ways.

use std::time::Duration;

use fleetcap_proto::Moment;

/// An entry can wait for one write and then take another, so equal disks differ by up to two times.
const MUCH_SLOWER: u32 = 4;
const NEGLIGIBLE_DELAY: Duration = Duration::from_millis(100);
/// The leader should hand over once entries in a row have been delayed by this much in all.
const TOLERATED_DELAY: Duration = Duration::from_secs(1);
/// If it still leads then, it should try again.
const RETRY_AFTER: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct SlowDisk {
    timed: Option<Timed>,
    earlier_delay: Duration,
    quiet_until: Moment,
}

struct Timed {
    index: u64,
    appended_at: Moment,
    committed_at: Option<Moment>,
}

impl SlowDisk {
    /// Takes the log's last index, and how far it is committed and on this node's disk.
    pub fn follow(&mut self, now: Moment, last: u64, committed: u64, persisted: u64) {
        if let Some(timed) = self.timed.take_if(|timed| persisted >= timed.index) {
            self.earlier_delay = timed.delay(now).map_or(Duration::ZERO, |delay| self.earlier_delay + delay);
        }
        match &mut self.timed {
            Some(timed) if committed >= timed.index => _ = timed.committed_at.get_or_insert(now),
            None if last > committed.max(persisted) => {
                self.timed = Some(Timed { index: last, appended_at: now, committed_at: None })
            }
            _ => {}
        }
    }

    pub fn take_verdict(&mut self, now: Moment) -> bool {
        let delay = self.timed.as_ref().and_then(|timed| timed.delay(now)).unwrap_or_default();
        let is_too_slow = now >= self.quiet_until && self.earlier_delay + delay >= TOLERATED_DELAY;
        if is_too_slow {
            (self.earlier_delay, self.quiet_until) = (Duration::ZERO, now + RETRY_AFTER);
        }
        is_too_slow
    }
}

impl Timed {
    /// How long it has waited for this node's disk alone, if that is much longer than the others took.
    fn delay(&self, now: Moment) -> Option<Duration> {
        let (committed_at, waited) = (self.committed_at?, now.since(self.appended_at));
        let is_slow = waited > MUCH_SLOWER * committed_at.since(self.appended_at);
        Some(now.since(committed_at)).filter(|delay| is_slow && *delay > NEGLIGIBLE_DELAY)
    }
}
