//! Limits, and patches to their settings.

use std::{collections::BTreeSet, sync::Arc};

use fleetcap_proto::{
    LimitName, Rate, SlotName, internal as pb,
    timing::DEFAULT_MAX_PAUSE,
    words::{Counts, Fairness, Mode, OnOutage, OnPushback, PushbackScope},
};
use prost::Message;

use super::{convert_values, duration, millis};
use crate::state::{Definition, Limit, Loosest, Patch, Settings, Spent, Temporary};

/// The most that an entry of a map takes beyond its name.
const ENTRY_OVERHEAD: usize = 10;

impl From<Patch> for pb::SetLimit {
    fn from(patch: Patch) -> Self {
        let Patch {
            max_concurrent,
            max_rate,
            rate_margin,
            lease_ttl,
            grace,
            on_outage,
            mode,
            classes,
            per_key_max,
            key_overrides,
            fairness,
            on_pushback,
            pushback_scope,
            max_pause,
            min_concurrent,
            counts,
            also,
        } = patch;
        Self {
            max_concurrent,
            max_rate: max_rate.map(|rate| rate.map(store_rate).unwrap_or_default()),
            rate_margin: rate_margin.map(|margin| pb::Margin { millis: margin.map(millis) }),
            lease_ttl_ms: lease_ttl.map(millis),
            grace_ms: grace.map(millis),
            hold: on_outage.map(|it| it == OnOutage::Hold),
            observe: mode.map(|it| it == Mode::Observe),
            classes: classes.map(|classes| pb::Classes { by_name: convert_values(classes) }),
            per_key_max: per_key_max.map(|max| pb::KeyCap { max }),
            key_overrides: key_overrides.map(|by_key| pb::KeyOverrides { by_key }),
            by_caller: fairness.map(|it| it == Fairness::Callers),
            on_pushback: on_pushback.map(store_on_pushback),
            pause_by_key: pushback_scope.map(|it| it == PushbackScope::Key),
            max_pause_ms: max_pause.map(millis),
            min_concurrent,
            counts_cost: counts.map(|it| it == Counts::Cost),
            also: also.map(|names| pb::Links { names: store_links(names) }),
            name: String::new(),
            if_version: None,
            revert_after_ms: None,
        }
    }
}

impl From<pb::SetLimit> for Patch {
    fn from(stored: pb::SetLimit) -> Self {
        let pb::SetLimit {
            max_concurrent,
            max_rate,
            rate_margin,
            lease_ttl_ms,
            grace_ms,
            hold,
            observe,
            classes,
            per_key_max,
            key_overrides,
            by_caller,
            on_pushback: reaction,
            pause_by_key,
            max_pause_ms,
            min_concurrent,
            counts_cost,
            also,
            name: _,
            if_version: _,
            revert_after_ms: _,
        } = stored;
        Self {
            max_concurrent,
            max_rate: max_rate.map(load_rate),
            rate_margin: rate_margin.map(|margin| margin.millis.map(duration)),
            lease_ttl: lease_ttl_ms.map(duration),
            grace: grace_ms.map(duration),
            on_outage: hold.map(on_outage),
            mode: observe.map(mode),
            classes: classes.map(|classes| convert_values(classes.by_name)),
            per_key_max: per_key_max.map(|cap| cap.max),
            key_overrides: key_overrides.map(|overrides| overrides.by_key),
            fairness: by_caller.map(fairness),
            on_pushback: reaction.map(on_pushback),
            pushback_scope: pause_by_key.map(pushback_scope),
            max_pause: max_pause_ms.map(duration),
            counts: counts_cost.map(counts),
            also: also.map(|links| load_links(links.names)),
            min_concurrent,
        }
    }
}

impl From<&Limit> for pb::LimitRecord {
    fn from(Limit { definition, version, loosest, earlier, deleted, leases: _, spent }: &Limit) -> Self {
        let Definition { settings, temporary } = definition.clone();
        let Settings {
            max_concurrent,
            max_rate,
            rate_margin,
            lease_ttl,
            grace,
            on_outage,
            mode,
            classes,
            per_key_max,
            key_overrides,
            fairness,
            on_pushback,
            pushback_scope,
            max_pause,
            min_concurrent,
            counts,
            also,
        } = settings;
        let Loosest {
            cap: promised,
            on_outage: loosest_on_outage,
            mode: loosest_mode,
            has_higher_class_or_key_cap,
            lacks_links_for,
        } = *loosest;
        Self {
            max_concurrent,
            max_rate: max_rate.map(store_rate),
            rate_margin_ms: rate_margin.map(millis),
            earlier: earlier.clone().map(|earlier| Patch::from(*earlier).into()),
            spent: spent.iter().map(|(index, batches)| (*index, store_spent(batches))).collect(),
            lease_ttl_ms: millis(lease_ttl),
            grace_ms: millis(grace),
            hold: on_outage == OnOutage::Hold,
            observe: mode == Mode::Observe,
            classes: convert_values(classes),
            per_key_max,
            key_overrides,
            by_caller: fairness == Fairness::Callers,
            on_pushback: store_on_pushback(on_pushback),
            pause_by_key: pushback_scope == PushbackScope::Key,
            max_pause_ms: (max_pause != DEFAULT_MAX_PAUSE).then(|| millis(max_pause)),
            min_concurrent: (min_concurrent != 1).then_some(min_concurrent),
            temporary: temporary.map(Into::into),
            version: *version,
            deleted: *deleted,
            promised,
            promised_hold: loosest_on_outage == OnOutage::Hold,
            promised_observe: loosest_mode == Mode::Observe,
            promised_looser_parts: has_higher_class_or_key_cap,
            counts_cost: counts == Counts::Cost,
            also: store_links(also),
            promised_unlinked_ms: lacks_links_for.map(millis),
        }
    }
}

impl From<pb::LimitRecord> for Limit {
    fn from(stored: pb::LimitRecord) -> Self {
        let pb::LimitRecord {
            max_concurrent,
            max_rate,
            rate_margin_ms,
            earlier,
            spent,
            lease_ttl_ms,
            grace_ms,
            hold,
            observe,
            classes,
            per_key_max,
            key_overrides,
            by_caller,
            on_pushback: reaction,
            pause_by_key,
            max_pause_ms,
            min_concurrent,
            temporary,
            version,
            deleted,
            promised,
            promised_hold,
            promised_observe,
            promised_looser_parts,
            counts_cost,
            also,
            promised_unlinked_ms,
        } = stored;
        let settings = Settings {
            max_concurrent,
            max_rate: max_rate.and_then(load_rate),
            rate_margin: rate_margin_ms.map(duration),
            lease_ttl: duration(lease_ttl_ms),
            grace: duration(grace_ms),
            on_outage: on_outage(hold),
            mode: mode(observe),
            classes: convert_values(classes),
            per_key_max,
            key_overrides,
            fairness: fairness(by_caller),
            on_pushback: on_pushback(reaction),
            pushback_scope: pushback_scope(pause_by_key),
            max_pause: max_pause_ms.map_or(DEFAULT_MAX_PAUSE, duration),
            min_concurrent: min_concurrent.unwrap_or(1),
            counts: counts(counts_cost),
            also: load_links(also),
        };
        let loosest = Loosest {
            cap: promised,
            on_outage: on_outage(promised_hold),
            mode: mode(promised_observe),
            has_higher_class_or_key_cap: promised_looser_parts,
            lacks_links_for: promised_unlinked_ms.map(duration),
        };
        let definition = Definition { settings, temporary: temporary.map(Into::into) };
        let earlier = earlier.map(|earlier| Settings::default().with(earlier.into()).into());
        let spent = spent.into_iter().map(|(index, stored)| (index, load_spent(stored))).collect();
        Self { definition, version, loosest, earlier, deleted, leases: BTreeSet::new(), spent }
    }
}

impl Definition {
    /// What its lists take when stored. Every release must work this out alike, or replicas would disagree on
    /// whether a change fits.
    pub(in crate::state) fn list_bytes(&self) -> usize {
        let Settings { classes, key_overrides, .. } = &self.settings;
        let classes =
            classes.iter().map(|(name, class)| name.len() + pb::ClassRecord::from(*class).encoded_len());
        let entries =
            classes.chain(key_overrides.keys().map(String::len)).map(|bytes| bytes + ENTRY_OVERHEAD);
        entries.chain(self.temporary.clone().map(|it| pb::Temporary::from(it).encoded_len())).sum()
    }
}

impl From<Temporary> for pb::Temporary {
    fn from(Temporary { displaced, until_unix_ms }: Temporary) -> Self {
        Self { lasting: Some(displaced.into()), until_unix_ms }
    }
}

impl From<pb::Temporary> for Temporary {
    fn from(pb::Temporary { lasting, until_unix_ms }: pb::Temporary) -> Self {
        Self { displaced: lasting.unwrap_or_default().into(), until_unix_ms }
    }
}

fn store_rate(Rate { calls, window }: Rate) -> pb::RateRecord {
    pb::RateRecord { calls, window_ms: millis(window) }
}

fn load_rate(pb::RateRecord { calls, window_ms }: pb::RateRecord) -> Option<Rate> {
    (window_ms > 0).then_some(Rate { calls, window: duration(window_ms) })
}

fn store_spent(batches: &[Spent]) -> pb::SpentRecords {
    let store = |Spent { name: SlotName { class, key }, permits, left }: &Spent| pb::SpentRecord {
        class: class.to_string(),
        key: key.to_string(),
        permits: *permits,
        left_ms: millis(*left),
    };
    pb::SpentRecords { batches: batches.iter().map(store).collect() }
}

fn load_spent(pb::SpentRecords { batches }: pb::SpentRecords) -> Arc<[Spent]> {
    let load = |pb::SpentRecord { class, key, permits, left_ms }| Spent {
        name: SlotName::unchecked(&class, &key),
        permits,
        left: duration(left_ms),
    };
    batches.into_iter().map(load).collect()
}

fn store_links(names: BTreeSet<LimitName>) -> Vec<String> {
    names.iter().map(LimitName::to_string).collect()
}

fn load_links(names: Vec<String>) -> BTreeSet<LimitName> {
    names.iter().map(|name| LimitName::unchecked(name)).collect()
}

fn counts(cost: bool) -> Counts {
    if cost { Counts::Cost } else { Counts::Calls }
}

fn on_outage(hold: bool) -> OnOutage {
    if hold { OnOutage::Hold } else { OnOutage::Stop }
}

fn mode(observe: bool) -> Mode {
    if observe { Mode::Observe } else { Mode::Enforce }
}

fn fairness(by_caller: bool) -> Fairness {
    if by_caller { Fairness::Callers } else { Fairness::Pods }
}

fn pushback_scope(by_key: bool) -> PushbackScope {
    if by_key { PushbackScope::Key } else { PushbackScope::Limit }
}

fn on_pushback(stored: i32) -> OnPushback {
    match pb::OnPushback::try_from(stored).unwrap_or_default() {
        pb::OnPushback::Unspecified => OnPushback::Ignore,
        pb::OnPushback::Pause => OnPushback::Pause,
        pb::OnPushback::Adapt => OnPushback::Adapt,
    }
}

fn store_on_pushback(reaction: OnPushback) -> i32 {
    i32::from(match reaction {
        OnPushback::Ignore => pb::OnPushback::Unspecified,
        OnPushback::Pause => pb::OnPushback::Pause,
        OnPushback::Adapt => pb::OnPushback::Adapt,
    })
}
