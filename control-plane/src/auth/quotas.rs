//! Counts each caller's connections and streams, and paces its agents' requests.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use fleetcap_proto::{Moment, Pace};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tonic::Status;

use super::Caller;

/// All of a caller's agents together may send as much as this many single agents may.
const AGENTS_WORTH: u32 = 2;
const BURST: Duration = Duration::from_millis(250);

pub struct Quotas {
    taken: Mutex<BTreeMap<(Arc<str>, Kind), usize>>,
    paces: Mutex<BTreeMap<Arc<str>, Pace>>,
    origin: Instant,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Connection,
    Stream,
}

/// Free again when dropped.
pub struct QuotaGuard {
    quotas: Arc<Quotas>,
    caller: Arc<str>,
    kind: Kind,
}

impl Default for Quotas {
    fn default() -> Self {
        Self { taken: Mutex::default(), paces: Mutex::default(), origin: Instant::now() }
    }
}

impl Quotas {
    pub fn take(self: &Arc<Self>, caller: &Caller, kind: Kind) -> Result<QuotaGuard, Status> {
        let (what, most) = match kind {
            Kind::Connection => ("connections", caller.max_connections),
            Kind::Stream => ("streams", caller.max_streams),
        };
        let (name, mut taken) = (&caller.access.caller, self.taken.lock());
        let count = taken.entry((name.clone(), kind)).or_default();
        if *count >= most {
            return Err(Status::resource_exhausted(format!(
                "caller \"{name}\" has its most {what}, {most}; see max_{what}"
            )));
        }
        *count += 1;
        Ok(QuotaGuard { quotas: self.clone(), caller: name.clone(), kind })
    }
}

impl QuotaGuard {
    /// Waits for the caller's turn, so that its streams cannot between them fill the leader's queue.
    pub async fn pace(&self, cost: Duration) {
        let Self { quotas, caller, .. } = self;
        let now = Moment::ZERO + quotas.origin.elapsed();
        let ready_at = {
            let mut paces = quotas.paces.lock();
            let pace = paces.entry(caller.clone()).or_default();
            let ready_at = pace.ready_at(BURST);
            pace.spend(now, cost / AGENTS_WORTH);
            ready_at
        };
        if ready_at > now {
            sleep(ready_at.since(now)).await;
        }
    }
}

impl Drop for QuotaGuard {
    fn drop(&mut self) {
        self.quotas.taken.lock().entry((self.caller.clone(), self.kind)).and_modify(|count| *count -= 1);
    }
}

#[cfg(test)]
#[tokio::test(start_paused = true)]
async fn a_callers_streams_share_one_pace_which_holds_up_no_other_caller() {
    let quotas = Arc::new(Quotas::default());
    let quota = |name: &str| QuotaGuard { quotas: quotas.clone(), caller: name.into(), kind: Kind::Stream };
    let [first, second, other] = ["flood", "flood", "other"].map(quota);
    let (began, second_long) = (Instant::now(), Duration::from_secs(1));
    let flood = async |quota: &QuotaGuard| {
        for _ in 0..10 {
            quota.pace(second_long).await;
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
