//! Gives watchers the latest picture of each limit, however slowly they read.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex, PoisonError, Weak},
    time::Duration,
};

use fleetcap_proto::{LimitName, Moment, v1};
use tokio::sync::Notify;

use crate::{replica::Replica, state::MAX_LIMITS};

const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);
/// Keeps sampling to a small part of the leader's time, however large the fleet.
const SAMPLE_INTERVAL_PER_RECORD: Duration = Duration::from_micros(20);
/// A silent pod's countdown, and the count of recent refusals, change although nothing happens.
const REDRAW_INTERVAL: Duration = Duration::from_secs(1);

/// `None` for a limit that no longer exists.
pub type Updates = BTreeMap<LimitName, Option<Arc<Picture>>>;

/// A limit apart from its leases, so that a watcher who wants few of them copies no more.
pub struct Picture {
    pub limit: v1::Limit,
    pub leases: Vec<v1::Lease>,
}

/// Holds at most one update for each limit, so a newer one replaces what was not read.
pub struct Mailbox {
    only: Option<LimitName>,
    /// `None` once the watcher is too far behind to be told everything.
    updates: Mutex<Option<Updates>>,
    filled: Notify,
}

impl Mailbox {
    pub fn new(only: Option<LimitName>) -> Self {
        Self { only, updates: Mutex::new(Some(Updates::new())), filled: Notify::new() }
    }

    pub async fn take(&self) -> Option<Updates> {
        self.filled.notified().await;
        self.updates.lock().unwrap_or_else(PoisonError::into_inner).as_mut().map(std::mem::take)
    }

    fn put(&self, new: impl IntoIterator<Item = (LimitName, Option<Arc<Picture>>)>) {
        let mut updates = self.updates.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(updates) = &mut *updates {
            updates.extend(new);
        }
        updates.take_if(|updates| updates.len() > 2 * MAX_LIMITS);
        self.filled.notify_one();
    }
}

#[derive(Default)]
pub struct Watchers {
    mailboxes: Vec<Weak<Mailbox>>,
    /// Changed since their last sample for the timeline.
    unsampled: BTreeSet<LimitName>,
    sample_at: Moment,
    /// Limits whose last picture grows stale by itself.
    restless: BTreeSet<LimitName>,
    redraw_at: Moment,
}

impl Watchers {
    pub fn add(&mut self, mailbox: &Arc<Mailbox>, replica: &Replica, now: Moment) {
        let names: Vec<_> = match &mailbox.only {
            Some(name) => vec![name],
            None => replica.state().limits_after("").map(|(name, _)| name).collect(),
        };
        mailbox.put(names.into_iter().map(|name| (name.clone(), self.draw(replica, now, name))));
        self.mailboxes.push(Arc::downgrade(mailbox));
    }

    /// Each changed limit is drawn once, and only if somebody watches it.
    pub fn publish(&mut self, replica: &mut Replica, now: Moment) {
        self.mailboxes.retain(|mailbox| mailbox.strong_count() > 0);
        let mailboxes: Vec<_> = self.mailboxes.iter().filter_map(Weak::upgrade).collect();
        let mut changed: BTreeSet<_> = replica.take_changed().collect();
        self.unsampled.extend(changed.iter().cloned());
        if now >= self.sample_at {
            self.sample_at =
                now + SAMPLE_INTERVAL.max(SAMPLE_INTERVAL_PER_RECORD * replica.state().record_count() as u32);
            std::mem::take(&mut self.unsampled).iter().for_each(|name| replica.take_sample(now, name));
        }
        if now >= self.redraw_at {
            self.redraw_at = now + REDRAW_INTERVAL;
            changed.append(&mut self.restless);
        }
        for name in changed {
            let mut view = None;
            for mailbox in
                mailboxes.iter().filter(|mailbox| mailbox.only.as_ref().is_none_or(|only| *only == name))
            {
                let view = view.get_or_insert_with(|| self.draw(replica, now, &name));
                mailbox.put([(name.clone(), view.clone())]);
            }
        }
    }

    fn draw(&mut self, replica: &Replica, now: Moment, name: &LimitName) -> Option<Arc<Picture>> {
        let mut view = replica.view(now, name)?;
        let counts_down =
            view.condition == "restored" || view.permit_states.is_some_and(|states| states.silent() > 0);
        if counts_down || view.recently_refused() > 0 {
            self.restless.insert(name.clone());
        }
        Some(Arc::new(Picture { leases: std::mem::take(&mut view.leases), limit: view }))
    }

    /// A node that no longer leads has nothing true to tell them.
    pub fn clear(&mut self) {
        *self = Self::default();
    }
}
