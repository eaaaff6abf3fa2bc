//! Gives watchers the latest picture of each limit, however slowly they read.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, PoisonError, Weak},
};

use fleetcap_proto::{LimitName, Moment, v1};
use tokio::sync::Notify;

use crate::{replica::Replica, state::MAX_LIMITS};

/// `None` for a limit that no longer exists.
pub type Updates = BTreeMap<LimitName, Option<Arc<v1::Limit>>>;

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

    fn put(&self, new: impl IntoIterator<Item = (LimitName, Option<Arc<v1::Limit>>)>) {
        let mut updates = self.updates.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(updates) = &mut *updates {
            updates.extend(new);
        }
        updates.take_if(|updates| updates.len() > 2 * MAX_LIMITS);
        self.filled.notify_one();
    }
}

#[derive(Default)]
pub struct Watchers(Vec<Weak<Mailbox>>);

impl Watchers {
    pub fn add(&mut self, mailbox: &Arc<Mailbox>, replica: &Replica, now: Moment) {
        let names: Vec<_> = match &mailbox.only {
            Some(name) => vec![name],
            None => replica.state().limits_after("").map(|(name, _)| name).collect(),
        };
        mailbox.put(names.into_iter().map(|name| (name.clone(), replica.view(now, name).map(Arc::new))));
        self.0.push(Arc::downgrade(mailbox));
    }

    /// Each changed limit is drawn once, and only if somebody watches it.
    pub fn publish(&mut self, replica: &mut Replica, now: Moment) {
        self.0.retain(|mailbox| mailbox.strong_count() > 0);
        let mailboxes: Vec<_> = self.0.iter().filter_map(Weak::upgrade).collect();
        for name in replica.take_changed() {
            let mut view = None;
            for mailbox in
                mailboxes.iter().filter(|mailbox| mailbox.only.as_ref().is_none_or(|only| *only == name))
            {
                let view = view.get_or_insert_with(|| replica.view(now, &name).map(Arc::new));
                mailbox.put([(name.clone(), view.clone())]);
            }
        }
    }

    /// A node that no longer leads has nothing true to tell them.
    pub fn clear(&mut self) {
        self.0.clear();
    }
}
