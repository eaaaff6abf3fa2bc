//! Finds permits that have been held for too long, with no record of each and no extra write on the hot path.
//!
//! Time is cut into eras. Only a call that outlives the era in which it began is counted when it ends, so those
//! that have not ended can be told by subtraction.

use std::sync::atomic::Ordering::*;

use super::{
    Pool,
    word::{ODD_ERA, Word},
};
use crate::sync::AtomicU32;

pub struct Ages {
    era: AtomicU32,
    /// Calls that were running when this era began, and are still.
    elders: AtomicU32,
    /// Those of them that have already been reported.
    reported: AtomicU32,
}

impl Ages {
    pub fn new() -> Self {
        Self { era: AtomicU32::new(0), elders: AtomicU32::new(0), reported: AtomicU32::new(0) }
    }

    #[inline]
    pub fn era(&self) -> u32 {
        self.era.load(Acquire)
    }

    #[inline]
    pub fn note_end(&self, began_in: u32, ended_in: u32) {
        if began_in != ended_in {
            self.elders.fetch_sub(1, Relaxed);
            self.reported.fetch_sub(u32::from(ended_in.wrapping_sub(began_in) > 1), Relaxed);
        }
    }
}

impl Pool {
    /// Ends the era, and says how many permits have been held through all of it and were not reported before.
    /// Only one thread calls this.
    pub fn count_long_holds(&self) -> u32 {
        let Ages { era, elders, reported } = &self.ages;
        // A call that is just ending can put either below zero for a moment.
        let [old, known] = [elders, reported].map(|count| (count.load(Relaxed) as i32).max(0) as u32);
        let running = Word(self.word.0.fetch_xor(ODD_ERA, AcqRel)).in_flight();
        era.fetch_add(1, Release);
        elders.fetch_add(running.wrapping_sub(old), Relaxed);
        reported.fetch_add(old.wrapping_sub(known), Relaxed);
        old.saturating_sub(known)
    }
}
