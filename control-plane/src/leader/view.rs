//! The picture of limits and leases that operators see.

use std::time::Duration;

use fleetcap_proto::{LeaseId, LimitName, Moment, v1};

use super::{Leader, expiry};
use crate::state::{Limit, State};

impl Leader {
    pub fn view_limit(&self, name: &LimitName, limit: &Limit) -> v1::Limit {
        let book = self.books.get(name);
        let reports =
            || limit.leases.iter().filter_map(|id| self.leases.get(id)).map(|tenure| &tenure.report);
        v1::Limit {
            name: name.to_string(),
            max_concurrent: Some(limit.record.max_concurrent),
            lease_ttl: millis(limit.record.lease_ttl_ms.into()),
            grace: millis(limit.record.grace_ms.into()),
            on_outage: if limit.record.hold { "hold" } else { "stop" }.into(),
            version: limit.record.version,
            enforced: Some(limit.is_enforced()),
            promised: Some(limit.record.promised),
            granted: Some(book.map_or(0, |book| book.ledger.counted()).try_into().unwrap_or(u32::MAX)),
            in_flight: Some(reports().map(|report| report.in_flight).fold(0, u32::saturating_add)),
            waiting: Some(reports().map(|report| report.waiting).fold(0, u32::saturating_add)),
            demand: Some(reports().map(|report| report.demand).sum::<f32>().round() as u32),
            pods: Some(limit.leases.len() as u32),
            saturated: Some(book.is_some_and(|book| book.allocator.is_saturated())),
            leases: Vec::new(),
        }
    }

    pub fn view_limit_with_leases(
        &self,
        now: Moment,
        name: &LimitName,
        limit: &Limit,
        state: &State,
    ) -> v1::Limit {
        let leases = limit.leases.iter().filter_map(|id| self.view_lease(now, *id, state)).collect();
        v1::Limit { leases, ..self.view_limit(name, limit) }
    }

    pub fn view_lease(&self, now: Moment, id: LeaseId, state: &State) -> Option<v1::Lease> {
        let (record, tenure) = (state.lease(id)?, self.leases.get(&id)?);
        let ledger = &self.books.get(&tenure.limit)?.ledger;
        let account = id.default_account();
        let state = match tenure.stream {
            _ if record.evicted => "evicted",
            Some(_) => "active",
            None if ledger.is_attached(account) => "silent",
            None => "unheard",
        };
        Some(v1::Lease {
            id: id.0,
            limit: record.limit.clone(),
            pod: record.pod.clone(),
            state: state.into(),
            permits: Some(ledger.count(account)),
            in_flight: Some(tenure.report.in_flight),
            waiting: Some(tenure.report.waiting),
            demand: Some(tenure.report.demand.round() as u32),
            since_renewal: millis(now.since(tenure.renewed_at).as_millis() as u64),
            expires_in: millis(expiry::due(tenure.renewed_at, record).since(now).as_millis() as u64),
        })
    }
}

fn millis(millis: u64) -> Option<prost_types::Duration> {
    Duration::from_millis(millis).try_into().ok()
}
