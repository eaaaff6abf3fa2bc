//! Makes one watcher's batches from the shared pictures, within what all of a node's watchers may cost together.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use fleetcap_proto::{
    LimitName,
    v1::{Limit, WatchLimitsResponse},
};
use parking_lot::Mutex;
use prost::Message;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, watch},
    time::{Instant, sleep_until},
};
use tonic::Status;

use crate::{
    fault::Fault,
    runtime::{
        board::{Board, Picture, Place, Update},
        watchers::Subscription,
    },
};

const MAX_WATCHERS: usize = 1_000;
/// With the largest limit on top, a batch still fits gRPC's usual 4 MiB.
const MAX_BATCH_BYTES: usize = 512 * 1024;
/// Each watcher can have a batch waiting, so with many of them batches are smaller.
const ALL_BATCHES_BYTES: usize = 8 << 20;
/// Encoding runs on the threads that also carry heartbeats and renewals.
const BYTES_PER_SECOND: f64 = 24e6;

pub struct WatchBudget {
    places: Arc<Semaphore>,
    /// When all that has been sent so far is paid for.
    paid_at: Mutex<Instant>,
}

pub struct Reader {
    source: Source,
    max_leases: Option<u32>,
    is_first: bool,
    /// It has nothing more to read until something is posted.
    is_up_to_date: bool,
    next_turn: Instant,
}

enum Source {
    /// With the limit's name, if the watcher knows it to exist.
    One(watch::Receiver<Option<Arc<Picture>>>, Option<LimitName>),
    All(watch::Receiver<Board>, Place),
}

impl WatchBudget {
    pub fn new() -> Self {
        Self { places: Arc::new(Semaphore::new(MAX_WATCHERS)), paid_at: Mutex::new(Instant::now()) }
    }

    pub fn admit(&self) -> Result<OwnedSemaphorePermit, Fault> {
        let too_many = |_| Fault::Exhausted(format!("a node serves at most {MAX_WATCHERS} watches"));
        self.places.clone().try_acquire_owned().map_err(too_many)
    }

    fn batch_bytes(&self) -> usize {
        let watchers = MAX_WATCHERS - self.places.available_permits();
        MAX_BATCH_BYTES.min(ALL_BATCHES_BYTES / watchers.max(1))
    }

    /// Says when the watcher may have more.
    fn spend(&self, bytes: usize) -> Instant {
        let mut paid_at = self.paid_at.lock();
        *paid_at = Instant::now().max(*paid_at) + Duration::from_secs_f64(bytes as f64 / BYTES_PER_SECOND);
        *paid_at
    }
}

impl Reader {
    pub fn new(subscription: Subscription, max_leases: Option<u32>) -> Self {
        let source = match subscription {
            Subscription::One(picture) => Source::One(picture, None),
            Subscription::All(board) => {
                let place = board.borrow().start();
                Source::All(board, place)
            }
        };
        Self { source, max_leases, is_first: true, is_up_to_date: false, next_turn: Instant::now() }
    }

    /// Only the first can be empty. It fails with no status once this node no longer leads.
    pub async fn next_batch(&mut self, budget: &WatchBudget) -> Result<WatchLimitsResponse, Option<Status>> {
        loop {
            sleep_until(self.next_turn).await;
            if self.is_up_to_date {
                self.source.changed().await.map_err(|_| None)?;
            }
            // By name, so that a limit which is deleted and made again is not in both of a batch's lists.
            let (mut limits, mut bytes, most_bytes) = (BTreeMap::new(), 0, budget.batch_bytes());
            self.is_up_to_date = false;
            while bytes < most_bytes && !self.is_up_to_date {
                if let Some((name, picture)) = self.next_update()? {
                    let limit = picture.map(|picture| trimmed(&picture, self.max_leases));
                    bytes += limit.as_ref().map_or(name.as_str().len(), Limit::encoded_len);
                    limits.insert(name, limit);
                }
            }
            if std::mem::take(&mut self.is_first) || bytes > 0 {
                self.next_turn = budget.spend(bytes);
                let deleted = limits
                    .extract_if(.., |_, limit| limit.is_none())
                    .map(|(name, _)| name.to_string())
                    .collect();
                let limits = limits.into_values().flatten().collect();
                return Ok(WatchLimitsResponse { limits, deleted, timeline: None });
            }
        }
    }

    fn next_update(&mut self) -> Result<Option<Update>, Status> {
        Ok(match &mut self.source {
            Source::One(picture, known) => {
                self.is_up_to_date = true;
                let picture = picture.borrow_and_update().clone();
                let before =
                    std::mem::replace(known, picture.as_ref().and_then(|it| it.limit.name.parse().ok()));
                before.or(known.clone()).map(|name| (name, picture))
            }
            Source::All(board, place) => {
                let update = board.borrow_and_update().next(place).map_err(|_| fell_behind())?;
                self.is_up_to_date = update.is_none();
                update
            }
        })
    }
}

impl Source {
    async fn changed(&mut self) -> Result<(), watch::error::RecvError> {
        match self {
            Self::One(picture, _) => picture.changed().await,
            Self::All(board, _) => board.changed().await,
        }
    }
}

pub fn fell_behind() -> Status {
    tracing::info!("dropped a watcher that had fallen behind");
    Status::resource_exhausted("this watch has fallen too far behind; watch again")
}

/// The leases that stay are still oldest first.
fn trimmed(Picture { limit, leases }: &Picture, max_leases: Option<u32>) -> Limit {
    let mut kept: Vec<_> = leases.iter().collect();
    if let Some(most) = max_leases.map(|most| most as usize).filter(|most| *most < kept.len()) {
        kept.select_nth_unstable_by_key(most, |lease| {
            (std::cmp::Reverse((lease.permits(), lease.demand())), lease.id)
        });
        kept.truncate(most);
        kept.sort_by_key(|lease| lease.id);
    }
    Limit { leases: kept.into_iter().cloned().collect(), ..limit.clone() }
}
