//! The picture of limits and leases that operators see.

use std::{collections::BTreeMap, time::Duration};

use fleetcap_proto::{Account, LeaseId, LimitName, Moment, SlotName, internal::LimitRecord, v1};

use super::{Book, Leader, expiry, summary::summarise};
use crate::state::{Limit, State, settings};

const BUSIEST_KEYS: usize = 10;

/// Sums over some slots.
#[derive(Clone, Copy, Default)]
struct Use {
    granted: u32,
    in_flight: u32,
    waiting: u32,
    demand: f64,
}

impl Use {
    fn add(&mut self, book: &Book, account: Account, count: u32) {
        let reading = book.readings.get(&account).copied().unwrap_or_default();
        self.granted = self.granted.saturating_add(count);
        self.in_flight = self.in_flight.saturating_add(reading.in_flight);
        self.waiting = self.waiting.saturating_add(reading.waiting);
        self.demand += f64::from(reading.demand);
    }

    fn named(self, name: &str) -> v1::Usage {
        v1::Usage {
            name: name.into(),
            granted: Some(self.granted),
            in_flight: Some(self.in_flight),
            waiting: Some(self.waiting),
            demand: Some(self.demand.round() as u32),
            ..Default::default()
        }
    }
}

fn grouped<'a>(book: Option<&'a Book>, group: impl Fn(&'a SlotName) -> &'a str) -> BTreeMap<&'a str, Use> {
    let mut groups = BTreeMap::<_, Use>::new();
    if let Some(book) = book {
        book.ledger.accounts().for_each(|(account, name, count)| {
            groups.entry(group(name)).or_default().add(book, account, count)
        });
    }
    groups
}

/// What any node knows of a limit.
pub fn view_settings(name: &LimitName, record: &LimitRecord) -> v1::Limit {
    let classes = record.classes.iter().map(|(name, class)| v1::Class {
        name: name.clone(),
        reserved: Some(class.reserved),
        lendable: Some(class.lendable),
        max: class.max,
        share: Some(class.share),
    });
    v1::Limit {
        name: name.to_string(),
        max_concurrent: Some(record.max_concurrent),
        lease_ttl: millis(record.lease_ttl_ms.into()),
        grace: millis(record.grace_ms.into()),
        on_outage: if record.hold { "hold" } else { "stop" }.into(),
        mode: if record.observe { "observe" } else { "enforce" }.into(),
        classes: classes.collect(),
        per_key_max: record.per_key_max,
        key_overrides: record.key_overrides.clone(),
        version: record.version,
        reverts_at: record.temporary.as_ref().and_then(|temporary| timestamp(temporary.until_unix_ms)),
        reverts_to: record
            .temporary
            .as_ref()
            .map(|_| view_settings(name, &settings::reverted(record)).into_settings()),
        ..Default::default()
    }
}

pub fn timestamp(unix_ms: u64) -> Option<prost_types::Timestamp> {
    std::time::UNIX_EPOCH.checked_add(Duration::from_millis(unix_ms)).map(Into::into)
}

impl Leader {
    pub(super) fn total_use(&self, name: &LimitName) -> v1::Usage {
        grouped(self.books.get(name), |_| "").remove("").unwrap_or_default().named("")
    }

    pub fn view_limit(&self, name: &LimitName, limit: &Limit) -> v1::Limit {
        let (book, traffic, record) = (self.books.get(name), self.traffic.get(name), &limit.record);
        let all = self.total_use(name);
        let refusals = traffic.map(|log| log.all).unwrap_or_default();
        let mut class_usage = Vec::new();
        if !record.classes.is_empty() {
            let by_class = grouped(book, |name| &name.class);
            class_usage.extend([""].into_iter().chain(record.classes.keys().map(String::as_str)).map(
                |class| {
                    let refusals =
                        traffic.and_then(|log| log.by_class.get(class)).copied().unwrap_or_default();
                    let usage = by_class.get(class).copied().unwrap_or_default().named(class);
                    v1::Usage {
                        refused: Some(refusals.refused),
                        would_refuse: Some(refusals.would_refuse),
                        ..usage
                    }
                },
            ));
        }
        v1::Limit {
            enforced: Some(limit.is_obeyed() && !record.observe),
            promised: Some(record.promised).filter(|_| !record.promised_observe),
            granted: all.granted,
            in_flight: all.in_flight,
            waiting: all.waiting,
            demand: all.demand,
            pods: Some(limit.leases.len() as u32),
            saturated: Some(book.is_some_and(|book| book.allocator.is_saturated())),
            refused: Some(refusals.refused),
            would_refuse: Some(refusals.would_refuse),
            class_usage,
            keys: Some(book.map_or(0, |book| book.ledger.sums().key_count()) as u32),
            ..view_settings(name, record)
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
        let by_key = grouped(self.books.get(name), |name| &name.key);
        let mut keys: Vec<_> = by_key.into_iter().filter(|(key, _)| !key.is_empty()).collect();
        keys.sort_by(|(_, a), (_, b)| b.demand.total_cmp(&a.demand).then(b.granted.cmp(&a.granted)));
        let busiest_keys = keys.into_iter().take(BUSIEST_KEYS).map(|(key, used)| used.named(key)).collect();
        let view = v1::Limit {
            leases,
            busiest_keys,
            as_of: self.timelines.time(now),
            permit_states: Some(self.permit_states(now, name, limit, state)),
            recently_refused: Some(self.traffic.get(name).map_or(0, |log| log.recently_refused(now))),
            events: self.timelines.recent_events(name),
            ..self.view_limit(name, limit)
        };
        let (condition, summary) = summarise(&view, self.restore_wait_left(now));
        v1::Limit { condition: condition.into(), summary, ..view }
    }

    pub fn view_lease(&self, now: Moment, id: LeaseId, state: &State) -> Option<v1::Lease> {
        let (record, tenure) = (state.lease(id)?, self.leases.get(&id)?);
        let (book, mut all) = (self.books.get(&tenure.limit)?, Use::default());
        book.ledger.accounts_of(id).for_each(|account| all.add(book, account, book.ledger.count(account)));
        let state = match tenure.stream {
            _ if record.evicted => "evicted",
            Some(_) => "active",
            None if book.ledger.is_attached(id.default_account()) => "silent",
            None => "unheard",
        };
        Some(v1::Lease {
            id: id.0,
            limit: record.limit.clone(),
            pod: record.pod.clone(),
            state: state.into(),
            permits: Some(all.granted),
            in_flight: Some(all.in_flight),
            waiting: Some(all.waiting),
            demand: Some(all.demand.round() as u32),
            since_renewal: millis(now.since(tenure.renewed_at).as_millis() as u64),
            expires_in: millis(expiry::due(tenure.renewed_at, record).since(now).as_millis() as u64),
        })
    }
}

fn millis(millis: u64) -> Option<prost_types::Duration> {
    Duration::from_millis(millis).try_into().ok()
}
