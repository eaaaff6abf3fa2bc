//! A pod's one group for each limit, whether the application named the limit or a link did.

use std::{collections::BTreeMap, sync::Arc};

use fleetcap_proto::LimitName;

use super::{Pool, PoolGroup};
use crate::lock::Mutex;

pub struct Groups {
    caps: PodCaps,
    notify: Arc<dyn Fn(Arc<Pool>) -> bool + Send + Sync>,
    by_name: Mutex<BTreeMap<LimitName, Entry>>,
}

/// A pod's own settings, by limit.
#[derive(Clone, Default)]
pub struct PodCaps {
    pub local: BTreeMap<String, u32>,
    pub outage: BTreeMap<String, u32>,
}

struct Entry {
    group: Arc<PoolGroup>,
    /// The application makes calls on it.
    is_named: bool,
}

impl Groups {
    /// `notify` passes the protocol a pool that needs attention, from any thread, and says whether it could.
    pub fn new(caps: PodCaps, notify: impl Fn(Arc<Pool>) -> bool + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self { caps, notify: Arc::new(notify), by_name: Mutex::default() })
    }

    /// For the application. The group stays until it calls [`Self::release`].
    pub fn name(&self, limit: &LimitName) -> Arc<PoolGroup> {
        self.get_or_add(limit, true)
    }

    pub fn release(&self, limit: &LimitName) {
        self.by_name.lock().entry(limit.clone()).and_modify(|entry| entry.is_named = false);
    }

    pub fn get(&self, limit: &LimitName) -> Arc<PoolGroup> {
        self.get_or_add(limit, false)
    }

    /// Fails if the application has named it.
    pub fn remove(&self, limit: &LimitName) -> bool {
        let mut by_name = self.by_name.lock();
        let is_named = by_name.get(limit).is_some_and(|entry| entry.is_named);
        !is_named && by_name.remove(limit).is_some()
    }

    pub fn is_named(&self, limit: &LimitName) -> bool {
        self.by_name.lock().get(limit).is_some_and(|entry| entry.is_named)
    }

    fn get_or_add(&self, limit: &LimitName, is_named: bool) -> Arc<PoolGroup> {
        let new = || {
            let notify = self.notify.clone();
            let group = PoolGroup::new(limit.as_str(), move |pool| notify(pool));
            group.outage.set_calls(self.caps.outage.get(limit.as_str()).copied().unwrap_or(0));
            self.caps.local.get(limit.as_str()).inspect(|calls| group.set_local_cap(**calls));
            Entry { group, is_named }
        };
        let mut by_name = self.by_name.lock();
        let entry = by_name.entry(limit.clone()).or_insert_with(new);
        entry.is_named |= is_named;
        entry.group.clone()
    }
}
