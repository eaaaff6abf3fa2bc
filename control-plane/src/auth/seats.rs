//! Counts each caller's connections and streams, and paces its agents' requests.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use tokio::time::{Instant, sleep_until};
use tonic::Status;

use super::Caller;

/// All of a caller's agents together may send as much as this many single agents may.
const AGENTS_WORTH: u32 = 2;
const BURST: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct Seats {
    taken: Mutex<BTreeMap<(Arc<str>, Kind), usize>>,
    /// When each caller's requests so far will have been paid for.
    paid_at: Mutex<BTreeMap<Arc<str>, Instant>>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Connection,
    Stream,
}

/// Free again when dropped.
pub struct Seat(Arc<Seats>, (Arc<str>, Kind));

impl Seats {
    pub fn take(self: &Arc<Self>, caller: &Caller, kind: Kind) -> Result<Seat, Status> {
        let (what, most) = match kind {
            Kind::Connection => ("connections", caller.max_connections),
            Kind::Stream => ("streams", caller.max_streams),
        };
        let (name, mut taken) =
            (&caller.access.caller, self.taken.lock().unwrap_or_else(PoisonError::into_inner));
        let count = taken.entry((name.clone(), kind)).or_default();
        if *count >= most {
            return Err(Status::resource_exhausted(format!(
                "caller \"{name}\" has its most {what}, {most}; see max_{what}"
            )));
        }
        *count += 1;
        Ok(Seat(self.clone(), (name.clone(), kind)))
    }
}

impl Seat {
    /// Waits for the caller's turn, so that its streams cannot between them fill the leader's queue.
    pub async fn pace(&self, cost: Duration) {
        let now = Instant::now();
        let turn = {
            let mut by_caller = self.0.paid_at.lock().unwrap_or_else(PoisonError::into_inner);
            let paid_at = by_caller.entry(self.1.0.clone()).or_insert(now);
            std::mem::replace(paid_at, now.max(*paid_at) + cost / AGENTS_WORTH)
        };
        if turn > now + BURST {
            sleep_until(turn - BURST).await;
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.0
            .taken
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .entry(self.1.clone())
            .and_modify(|count| *count -= 1);
    }
}

#[cfg(test)]
#[tokio::test(start_paused = true)]
async fn a_callers_streams_share_one_pace_which_holds_up_no_other_caller() {
    let seats = Arc::new(Seats::default());
    let seat = |name: &str| Seat(seats.clone(), (name.into(), Kind::Stream));
    let [first, second, other] = ["flood", "flood", "other"].map(seat);
    let (began, second_long) = (Instant::now(), Duration::from_secs(1));
    let flood = async |seat: &Seat| {
        for _ in 0..10 {
            seat.pace(second_long).await;
        }
        began.elapsed()
    };
    let modest = async {
        other.pace(second_long).await;
        began.elapsed()
    };
    let (one, another, modest) = tokio::join!(flood(&first), flood(&second), modest);
    assert_eq!((one.max(another), modest), (Duration::from_millis(9_500) - BURST, Duration::ZERO));
}
