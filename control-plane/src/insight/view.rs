//! Limits and leases as the API shows them.

use std::{cmp::Reverse, collections::BTreeMap, time::Duration};

use fleetcap_proto::{
    LeaseId, LimitName, Moment, SlotName, SlotRef, v1,
    words::{Mode, Presence},
};

use super::{
    CallCounts, Insight, TrafficLog,
    condition::{Facts, summarise},
    permit_states::permit_states,
    timeline::Sample,
};
use crate::{
    fault::Fault,
    leader::{Leader, LimitState},
    state::{Limit, State, public::show_limit},
};

const BUSIEST_KEYS: usize = 10;
const OUTDATED_PODS: usize = 10;
const LINKING_LIMITS: usize = 10;
const KEY_PAUSES: usize = 10;
const PODS_PER_SAMPLE: usize = 10;

/// A leader at one moment.
pub struct View<'a> {
    pub now: Moment,
    pub state: &'a State,
    pub leader: &'a Leader,
    pub insight: &'a Insight,
}

/// Sums over some slots.
#[derive(Clone, Copy, Default)]
struct Totals {
    granted: u32,
    in_flight: u32,
    waiting: u32,
    demand: f64,
}

impl View<'_> {
    /// The settings, the totals and the condition.
    pub fn limit(&self, name: &LimitName, limit: &Limit) -> v1::Limit {
        let (leased, traffic) = (self.leader.limits().get(name), self.insight.traffic.get(name));
        let (all, refusals) = (self.totals(name).named(""), self.call_counts(name));
        let outdated_pods: Vec<_> =
            self.outdated(limit).take(OUTDATED_PODS).map(|(pod, _)| pod.into()).collect();
        let (worst_case, unleased_calls) = self.outage_caps(limit).unzip();
        let activity = traffic.and_then(|log| log.recent.activity(self.now));
        let mut pauses = self.pauses(name).peekable();
        let limits = &self.state.limits;
        let linking = limits.linking_to(name).filter(|other| limits.has_link(other.as_str(), name));
        let shown = v1::Limit {
            activity,
            recently_refused: Some(activity.unwrap_or_default().refused()),
            permit_states: Some(permit_states(self, name, limit)),
            soft_target: leased.and_then(|leased| leased.reactions().soft_target()),
            paused_for: pauses.next_if(|pause| pause.key.is_none()).and_then(|pause| time_left(&pause)),
            paused_keys: Some(pauses.count() as u32),
            cluster_warning: self.insight.unreachable.warning.clone(),
            worst_case,
            unleased_calls,
            enforced: Some(
                limit.is_obeyed() && limit.settings().mode == Mode::Enforce && outdated_pods.is_empty(),
            ),
            outdated_pods,
            promised: Some(limit.loosest.cap).filter(|_| limit.loosest.mode == Mode::Enforce),
            granted: all.granted,
            in_flight: all.in_flight,
            waiting: all.waiting,
            demand: all.demand,
            pods: Some(leased.map_or(0, LimitState::pod_count) as u32),
            saturated: Some(leased.is_some_and(|leased| leased.allocator().is_saturated(self.now))),
            refused: Some(refusals.refused),
            would_refuse: Some(refusals.would_refuse),
            class_usage: self.class_usage(name, limit),
            keys: Some(leased.map_or(0, |leased| leased.ledger().sums().key_count()) as u32),
            linked_from: linking.take(LINKING_LIMITS).map(LimitName::to_string).collect(),
            ..show_limit(name, limit)
        };
        let facts = Facts {
            restore_wait: self.leader.restore_wait_left(self.now),
            restored_window: leased
                .and_then(|it| it.closed_leases().restore_ends())
                .map(|at| at.since(self.now)),
            awaits_a_window: limit.awaits_a_window(),
            awaits_links: limit.loosest.lacks_links_for.is_some(),
            refusing_link: limit
                .settings()
                .also
                .iter()
                .filter_map(|link| self.refusals_on(link))
                .max_by_key(|(_, it)| it.refused()),
            window_left: leased.and_then(LimitState::window_passes_at).map(|at| at.since(self.now)),
            outdated: self.outdated(limit).next(),
            has_leases: !limit.leases.is_empty(),
            standstill: traffic.and_then(|log| log.recent.standstill(self.now)),
        };
        let (condition, summary) = summarise(&shown, &facts);
        v1::Limit { condition: condition.to_string(), summary, ..shown }
    }

    /// Those, with the leases, the keys and the events.
    pub fn picture(&self, name: &LimitName) -> Result<v1::Limit, Fault> {
        let (limit, timelines) = (self.state.limits.live(name)?, &self.insight.timelines);
        Ok(v1::Limit {
            leases: limit.leases.iter().filter_map(|id| self.lease(*id)).collect(),
            busiest_keys: self.busiest_keys(name),
            key_pauses: self.key_pauses(name),
            as_of: timelines.time(self.now),
            events: timelines.recent_events(name),
            ..self.limit(name, limit)
        })
    }

    /// In this term.
    pub fn call_counts(&self, name: &LimitName) -> CallCounts {
        self.insight.traffic.get(name).map(|log| log.all).unwrap_or_default()
    }

    pub fn lease(&self, id: LeaseId) -> Option<v1::Lease> {
        let (record, lease) = (self.state.leases.get(id)?, self.leader.leases().get(id)?);
        let limit = self.leader.limits().get(&lease.limit)?;
        let presence = match self.leader.sessions().stream_of(id) {
            _ if record.evicted => Presence::Evicted,
            Some(_) => Presence::Active,
            None if limit.ledger().is_attached(id.default_slot()) => Presence::Silent,
            None => Presence::Unheard,
        };
        let all = Totals::of_lease(limit, id).named("");
        let readings = || limit.ledger().slots_of(id).filter_map(|slot| limit.reading(slot));
        let waiting =
            readings().filter(|it| it.waiting > 0).map(|it| it.wait + self.now.since(it.reported_at));
        let waited = waiting.max().or(readings().max_by_key(|it| it.reported_at).map(|it| it.wait));
        Some(v1::Lease {
            id: id.0,
            program: self.leader.sessions().program_of(id).into(),
            waited: waited.and_then(whole_millis),
            limit: record.limit.to_string(),
            pod: record.pod.to_string(),
            state: presence.to_string(),
            permits: all.granted,
            in_flight: all.in_flight,
            waiting: all.waiting,
            demand: all.demand,
            since_renewal: whole_millis(self.now.since(lease.renewed_at)),
            outage_cap: Some(lease.outage.cap).filter(|cap| *cap > 0),
            expires_in: whole_millis(lease.expires_at(record, self.state).since(self.now)),
        })
    }

    pub fn advice(&self, name: &LimitName) -> Result<v1::AdviseLimitResponse, Fault> {
        let limit = self.state.limits.live(name)?;
        let (shown, none) = (self.limit(name, limit), TrafficLog::default());
        let past_hour = &self.insight.traffic.get(name).unwrap_or(&none).past_hour;
        let advice = past_hour.advise(self.now, limit, &shown);
        Ok(v1::AdviseLimitResponse { limit: Some(shown), ..advice })
    }

    pub fn timeline(&self, name: &LimitName) -> v1::Timeline {
        self.insight.timelines.view(name)
    }

    pub(super) fn sample(&self, name: &LimitName) -> Option<Sample> {
        let (limit, all) = (self.state.limits.live(name).ok()?, self.totals(name).named(""));
        let leased = self.leader.limits().get(name);
        let permits =
            |id: &LeaseId| Some((*id, Totals::of_lease(leased?, *id).granted)).filter(|(_, n)| *n > 0);
        let mut holders: Vec<_> = limit.leases.iter().filter_map(permits).collect();
        holders.sort_by_key(|(_, permits)| Reverse(*permits));
        let with_pod = |(id, permits)| Some((id, self.state.leases.get(id)?.pod.clone(), permits));
        Some(Sample {
            max_concurrent: limit.in_force().cap(),
            granted: all.granted(),
            in_flight: all.in_flight(),
            demand: all.demand(),
            soft_target: leased.and_then(|leased| leased.reactions().soft_target()),
            paused: self.pauses(name).next().is_some_and(|pause| pause.key.is_none()),
            largest: holders.into_iter().take(PODS_PER_SAMPLE).filter_map(with_pod).collect(),
        })
    }

    fn refusals_on<'a>(&self, name: &'a LimitName) -> Option<(&'a str, v1::Activity)> {
        Some((name.as_str(), self.insight.traffic.get(name)?.recent.activity(self.now)?))
    }

    /// The whole limit's comes first.
    fn pauses(&self, name: &LimitName) -> impl Iterator<Item = v1::Pause> {
        let pauses = self.leader.limits().get(name).and_then(|leased| leased.reactions().pauses());
        pauses.into_iter().flat_map(|pauses| pauses.running(self.now))
    }

    fn key_pauses(&self, name: &LimitName) -> Vec<v1::KeyPause> {
        let mut pauses: Vec<_> = self.pauses(name).collect();
        pauses.sort_by_key(|pause| Reverse(pause.left_ms));
        let show = |pause: v1::Pause| Some(v1::KeyPause { paused_for: time_left(&pause), key: pause.key? });
        pauses.into_iter().filter_map(show).take(KEY_PAUSES).collect()
    }

    /// If any pod has one: the most calls that there can be, and how many have no permit.
    fn outage_caps(&self, limit: &Limit) -> Option<(u64, u64)> {
        let (mut caps, mut calls) = (0, 0);
        for id in &limit.leases {
            let Some(lease) = self.leader.leases().get(*id).filter(|it| it.outage.cap > 0) else { continue };
            caps += u64::from(lease.outage.cap);
            calls += self.leader.sessions().stream_of(*id).map_or(0, |_| u64::from(lease.outage.calls));
        }
        (caps > 0).then_some((u64::from(limit.loosest.cap) + caps, calls))
    }

    /// The pods that cannot obey the limit, each with a setting that is beyond it.
    fn outdated<'a>(&'a self, limit: &'a Limit) -> impl Iterator<Item = (&'a str, &'static str)> {
        let required = limit.settings().requirements();
        let leases = required.clone().next().into_iter().flat_map(|_| &limit.leases);
        leases.filter_map(|id| self.leader.leases().get(*id)).filter_map(move |lease| {
            let (_, setting) = required.clone().find(|(needed, _)| !lease.capabilities.includes(*needed))?;
            Some((&*lease.pod, setting))
        })
    }

    fn class_usage(&self, name: &LimitName, limit: &Limit) -> Vec<v1::Usage> {
        let classes = &limit.settings().classes;
        if classes.is_empty() {
            return Vec::new();
        }
        let (by_class, traffic) = (self.grouped(name, |slot| &slot.class), self.insight.traffic.get(name));
        let usage = |class: &str| {
            let refusals = traffic.and_then(|log| log.by_class.get(class)).copied().unwrap_or_default();
            let usage = by_class.get(class).copied().unwrap_or_default().named(class);
            v1::Usage { refused: Some(refusals.refused), would_refuse: Some(refusals.would_refuse), ..usage }
        };
        [""].into_iter().chain(classes.keys().map(String::as_str)).map(usage).collect()
    }

    fn busiest_keys(&self, name: &LimitName) -> Vec<v1::Usage> {
        let mut keys: Vec<_> =
            self.grouped(name, |slot| &slot.key).into_iter().filter(|(key, _)| !key.is_empty()).collect();
        keys.sort_by(|(_, a), (_, b)| b.demand.total_cmp(&a.demand).then(b.granted.cmp(&a.granted)));
        keys.into_iter().take(BUSIEST_KEYS).map(|(key, totals)| totals.named(key)).collect()
    }

    fn totals(&self, name: &LimitName) -> Totals {
        self.grouped(name, |_| "").remove("").unwrap_or_default()
    }

    fn grouped(&self, name: &LimitName, group: fn(&SlotName) -> &str) -> BTreeMap<&str, Totals> {
        let mut groups = BTreeMap::<_, Totals>::new();
        if let Some(limit) = self.leader.limits().get(name) {
            for (slot, name, count) in limit.ledger().slots() {
                groups.entry(group(name)).or_default().add(limit, slot, count);
            }
            for (name, permits) in limit.closed_leases().batches() {
                groups.entry(group(name)).or_default().add_spent(permits);
            }
        }
        groups
    }
}

impl Totals {
    fn of_lease(limit: &LimitState, id: LeaseId) -> Self {
        let mut totals = Self::default();
        limit.ledger().slots_of(id).for_each(|slot| totals.add(limit, slot, limit.ledger().count(slot)));
        totals
    }

    fn add(&mut self, limit: &LimitState, slot: SlotRef, count: u32) {
        let reading = limit.reading(slot).unwrap_or_default();
        self.granted = self.granted.saturating_add(count);
        self.in_flight = self.in_flight.saturating_add(reading.in_flight);
        self.waiting = self.waiting.saturating_add(reading.waiting);
        self.demand += f64::from(reading.demand);
    }

    fn add_spent(&mut self, permits: u32) {
        self.granted = self.granted.saturating_add(permits);
        self.in_flight = self.in_flight.saturating_add(permits);
        self.demand += f64::from(permits);
    }

    fn named(self, name: &str) -> v1::Usage {
        v1::Usage {
            name: name.into(),
            granted: Some(self.granted),
            in_flight: Some(self.in_flight),
            waiting: Some(self.waiting),
            demand: Some(self.demand.round() as u32),
            refused: None,
            would_refuse: None,
        }
    }
}

pub(super) fn whole_millis(time: Duration) -> Option<prost_types::Duration> {
    Duration::from_millis(time.as_millis() as u64).try_into().ok()
}

/// Zero if it is unset.
pub fn seconds(time: Option<prost_types::Duration>) -> f64 {
    time.and_then(|time| Duration::try_from(time).ok()).unwrap_or_default().as_secs_f64()
}

fn time_left(pause: &v1::Pause) -> Option<prost_types::Duration> {
    whole_millis(Duration::from_millis(pause.left_ms.into()))
}
