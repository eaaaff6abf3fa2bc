//! What a handle's class and key select, in one process.

use std::sync::Arc;

use fleetcap_agent::{admission::Source, pool::Refusal};
use fleetcap_proto::SlotName;

use crate::{connection::Connection, handle::SharedState, limit::Limit};

#[derive(Clone)]
pub struct Slot {
    /// Keeps the limit in use.
    limit: Arc<Limit>,
    pub state: SharedState,
}

impl Slot {
    /// With no class and no key.
    pub fn of(limit: Arc<Limit>) -> Self {
        Self { state: limit.state.clone(), limit }
    }

    /// Another class and key of the same limit. They make no difference to a slot that has no lease.
    pub fn named(&self, name: &SlotName, connection: &Connection) -> Self {
        let Some(pool) = self.state.source.pool() else { return self.clone() };
        Self {
            state: self.limit.state_for(&pool.group, name, &connection.metrics),
            limit: self.limit.clone(),
        }
    }

    pub fn refusing(&self, refusal: Refusal) -> Self {
        let state = SharedState::single(self.state.with_source(Source::Invalid(refusal)));
        Self { state, limit: self.limit.clone() }
    }

    /// For a forked child. It takes none of this slot's locks.
    pub fn same_on(&self, connection: &Connection) -> Self {
        let plain = Self::of(connection.limit(&self.state.limit));
        match &self.state.source {
            Source::Leased { pool, .. } => plain.named(&pool.name, connection),
            Source::Local(_) => plain,
            Source::Invalid(refusal) => plain.refusing(*refusal),
        }
    }
}
