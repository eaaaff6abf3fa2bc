//! What only a rate has: a window that changes in steps, and spent permits that outlive their lease.

use std::time::Duration;

use fleetcap_proto::{Rate, SlotName, Window, bounds::MAX_CONCURRENT, words::OnOutage};

use super::{Limit, Patch, Settings, UNCAPPED};
use crate::fault::Fault;

/// Permits that no lease has, and that cannot be granted yet.
#[derive(Clone, Debug, PartialEq)]
pub struct Spent {
    pub name: SlotName,
    pub permits: u32,
    /// From when a node applies the entry that recorded them.
    pub left: Duration,
}

impl Spent {
    /// The cluster that a backup came from may have spent any number, under any name.
    pub(super) fn before_restore(left: Duration) -> Self {
        Self { name: SlotName::default(), permits: UNCAPPED, left }
    }

    pub fn is_from_before_restore(&self) -> bool {
        self.permits == UNCAPPED
    }
}

/// What keeps both rates: the longer window, and the lower of each cap.
pub(super) fn stricter_of(old: &Settings, new: &Settings) -> Settings {
    let (Some(old_window), Some(new_window)) = (old.window(), new.window()) else { return new.clone() };
    let Window { length, margin } = longer_of(old_window, new_window);
    let mut both = Settings {
        max_rate: Some(Rate { calls: old.cap().min(new.cap()), window: length }),
        rate_margin: Some(margin),
        per_key_max: old.per_key_max.into_iter().chain(new.per_key_max).min(),
        ..new.clone()
    };
    for (name, class) in &mut both.classes {
        class.max = old.classes.get(name).and_then(|old| old.max).into_iter().chain(class.max).min();
    }
    for key in old.key_overrides.keys().chain(new.key_overrides.keys()) {
        both.key_overrides.insert(key.clone(), old.key_cap(key).min(new.key_cap(key)));
    }
    both
}

pub(super) fn longer_of(one: Window, other: Window) -> Window {
    Window { length: one.length.max(other.length), margin: one.margin.max(other.margin) }
}

/// A limit is a cap on calls at once or a rate, for life. `old` may be a tombstone, whose leases are of its kind.
pub(super) fn check_kind(old: Option<&Limit>, patch: &Patch, new: &Settings) -> Result<(), Fault> {
    let asks_for_rate = patch.max_rate.flatten().is_some();
    let (field, other) =
        if asks_for_rate { ("max_rate", "max_concurrent") } else { ("max_concurrent", "max_rate") };
    let differs = |old: &&Limit| patch.has_cap() && old.settings().max_rate.is_some() != asks_for_rate;
    match (old.filter(differs), new.max_rate) {
        (Some(Limit { deleted: true, .. }), _) => Err(Fault::invalid(
            field,
            format!(
                "a deleted limit of this name had {other}, and still has permits out; wait, or use another name"
            ),
        )),
        (Some(_), _) => Err(Fault::invalid(
            field,
            format!("the limit has {other}, and cannot have both; set that, or make another limit"),
        )),
        (None, Some(_)) if new.on_outage == OnOutage::Hold => {
            Err(Fault::invalid("on_outage", "a rate cannot be kept under hold; use stop"))
        }
        (None, None) if new.rate_margin.is_some() => {
            Err(Fault::invalid("rate_margin", "it is only for a limit that has max_rate"))
        }
        (None, None) => patch.count_only_for_rates().map_or(Ok(()), |(field, count)| {
            Err(Fault::invalid(&field, format!("{count} is too large; use at most {MAX_CONCURRENT}")))
        }),
        (None, Some(_)) => Ok(()),
    }
}
