//! What an operator can set on a limit.
//!
//! To add a setting, add a line to the list. The compiler then finds each place that must know of it.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use fleetcap_proto::{
    Capabilities, LimitName, Rate, Version, Window,
    bounds::MAX_CONCURRENT,
    timing::DEFAULT_MAX_PAUSE,
    words::{Counts, Fairness, Mode, OnOutage, OnPushback, PushbackScope},
};

pub const UNCAPPED: u32 = u32::MAX;

macro_rules! settings {
    ($($field:ident: $type:ty = $default:expr,)*) => {
        #[derive(Clone, Debug, PartialEq)]
        pub struct Settings {
            $(pub $field: $type,)*
        }

        /// Some of the settings.
        #[derive(Clone, Debug, Default, PartialEq)]
        pub struct Patch {
            $(pub $field: Option<$type>,)*
        }

        impl Default for Settings {
            fn default() -> Self {
                Self { $($field: $default,)* }
            }
        }

        impl Settings {
            pub fn with(self, patch: Patch) -> Self {
                Self { $($field: patch.$field.unwrap_or(self.$field),)* }
            }
        }

        impl From<Settings> for Patch {
            fn from(settings: Settings) -> Self {
                Self { $($field: Some(settings.$field),)* }
            }
        }

        impl Patch {
            /// Its own settings, and `other`'s where it has none.
            pub fn or(self, other: Self) -> Self {
                Self { $($field: self.$field.or(other.$field),)* }
            }

            /// Those of its settings that `other` has too.
            pub fn only(self, other: &Self) -> Self {
                Self { $($field: self.$field.filter(|_| other.$field.is_some()),)* }
            }

            /// Those of its settings that `other` lacks.
            pub fn except(self, other: &Self) -> Self {
                Self { $($field: self.$field.filter(|_| other.$field.is_none()),)* }
            }

            fn without_defaults(&self) -> Self {
                Self { $($field: self.$field.clone().filter(|value| *value != $default),)* }
            }
        }
    };
}

settings! {
    max_concurrent: u32 = 0,
    max_rate: Option<Rate> = None,
    rate_margin: Option<Duration> = None,
    lease_ttl: Duration = Duration::from_secs(10),
    grace: Duration = Duration::from_secs(5),
    on_outage: OnOutage = OnOutage::Stop,
    mode: Mode = Mode::Enforce,
    classes: BTreeMap<String, Class> = BTreeMap::new(),
    per_key_max: Option<u32> = None,
    key_overrides: BTreeMap<String, u32> = BTreeMap::new(),
    fairness: Fairness = Fairness::Pods,
    on_pushback: OnPushback = OnPushback::Ignore,
    pushback_scope: PushbackScope = PushbackScope::Limit,
    max_pause: Duration = DEFAULT_MAX_PAUSE,
    min_concurrent: u32 = 1,
    counts: Counts = Counts::Calls,
    also: BTreeSet<LimitName> = BTreeSet::new(),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Class {
    pub reserved: u32,
    pub lendable: u32,
    pub max: Option<u32>,
    pub share: u32,
}

impl Default for Class {
    fn default() -> Self {
        Self { reserved: 0, lendable: 0, max: None, share: 1 }
    }
}

impl Patch {
    /// Whether it has what a limit is created with.
    pub fn has_cap(&self) -> bool {
        self.max_concurrent.is_some() || self.max_rate.flatten().is_some()
    }

    /// A field whose count is more than any cap on calls at once can be, and that count.
    pub(super) fn count_only_for_rates(&self) -> Option<(String, u32)> {
        let of_classes = self.classes.iter().flatten().flat_map(|(name, class)| {
            let counts = [("max", class.max.unwrap_or(0)), ("reserved", class.reserved)];
            counts.map(|(field, count)| (format!("classes.{name}.{field}"), count))
        });
        let of_keys = self.key_overrides.iter().flatten().map(|(_, max)| ("key_overrides".into(), *max));
        let others = [("per_key_max", self.per_key_max.flatten()), ("min_concurrent", self.min_concurrent)];
        let others = others.into_iter().filter_map(|(field, count)| Some((field.into(), count?)));
        of_classes.chain(of_keys).chain(others).find(|(_, count)| *count > MAX_CONCURRENT)
    }

    /// The oldest cluster version that can apply it. An older node drops a field, which does no harm to a default.
    pub fn version(&self) -> Version {
        self.without_defaults().version_to_revert()
    }

    /// The oldest that has all its fields, as is needed to store what they go back to.
    pub fn version_to_revert(&self) -> Version {
        let Self {
            max_concurrent: _,
            max_rate,
            rate_margin,
            lease_ttl: _,
            grace: _,
            on_outage: _,
            mode: _,
            classes: _,
            per_key_max: _,
            key_overrides: _,
            fairness,
            on_pushback,
            pushback_scope,
            max_pause,
            min_concurrent,
            counts,
            also,
        } = self;
        let has_pushback = on_pushback.is_some()
            || pushback_scope.is_some()
            || max_pause.is_some()
            || min_concurrent.is_some();
        match () {
            () if also.is_some() => Version::LINKS,
            () if counts.is_some() || self.count_only_for_rates().is_some() => Version::COSTS,
            () if max_rate.is_some() || rate_margin.is_some() => Version::RATES,
            () if has_pushback => Version::PUSHBACK,
            () if fairness.is_some() => Version::FAIRNESS,
            () => Version::FIRST,
        }
    }
}

impl Settings {
    /// How many permits the limit has.
    pub fn cap(&self) -> u32 {
        self.max_rate.map_or(self.max_concurrent, |rate| rate.calls)
    }

    pub(super) fn with_cap(self, calls: u32) -> Self {
        match self.max_rate {
            Some(rate) => Self { max_rate: Some(Rate { calls, ..rate }), ..self },
            None => Self { max_concurrent: calls, ..self },
        }
    }

    /// `None` unless the limit is a rate.
    pub fn window(&self) -> Option<Window> {
        self.max_rate.map(|rate| Window::new(rate.window, self.rate_margin))
    }

    /// How long a pod's calls can outlast its last renewal. On a rate only their beginnings count.
    pub fn lease_lifetime(&self) -> Duration {
        if self.max_rate.is_some() { self.lease_ttl } else { self.lease_ttl + self.grace }
    }

    /// What an agent must be able to do to obey them, each with its setting as operators write it.
    pub fn requirements(&self) -> impl Iterator<Item = (Capabilities, &'static str)> + Clone + use<> {
        // The leader enforces caps by what it grants, and every agent keeps to a lease's times.
        let Self {
            on_outage,
            mode,
            on_pushback,
            max_rate,
            counts,
            also,
            rate_margin: _,
            max_concurrent: _,
            lease_ttl: _,
            grace: _,
            classes: _,
            per_key_max: _,
            key_overrides: _,
            fairness: _,
            pushback_scope: _,
            max_pause: _,
            min_concurrent: _,
        } = self;
        let requirements = [
            (max_rate.is_some(), Capabilities::RATES, "max_rate"),
            (*counts == Counts::Cost, Capabilities::COSTS, "counts: cost"),
            (!also.is_empty(), Capabilities::LINKS, "also"),
            (*on_outage == OnOutage::Hold, Capabilities::HOLD, "on_outage: hold"),
            (*mode == Mode::Observe, Capabilities::OBSERVE, "mode: observe"),
            (*on_pushback != OnPushback::Ignore, Capabilities::PUSHBACK, "on_pushback"),
        ];
        requirements.into_iter().filter_map(|(is_used, needed, setting)| is_used.then_some((needed, setting)))
    }

    /// Under `observe` every call runs, so pushback is only counted.
    pub fn reaction(&self) -> OnPushback {
        if self.mode == Mode::Observe { OnPushback::Ignore } else { self.on_pushback }
    }

    /// The empty name is for calls that name no class.
    pub fn has_class(&self, class: &str) -> bool {
        class.is_empty() || self.classes.contains_key(class)
    }

    /// Calls that name no class have no cap of their own, and a class that is not defined gets nothing.
    pub fn class_cap(&self, class: &str) -> u32 {
        match self.classes.get(class) {
            Some(class) => class.max.unwrap_or(UNCAPPED),
            None if class.is_empty() => UNCAPPED,
            None => 0,
        }
    }

    pub fn key_cap(&self, key: &str) -> u32 {
        self.key_overrides.get(key).copied().or(self.per_key_max).unwrap_or(UNCAPPED)
    }

    /// The most that one call can ever be granted. Other classes keep what they reserve and do not lend.
    pub fn max_cost(&self, class: &str, key: &str) -> u32 {
        let (cap, others) = (u64::from(self.cap()), self.classes.iter().filter(|(name, _)| *name != class));
        // Reservations shrink with a cap that has been lowered under them.
        let scaled = |permits: u32| u64::from(permits) * cap / self.total_reserved().max(cap).max(1);
        let kept: u64 = others.map(|(_, class)| scaled(class.reserved.saturating_sub(class.lendable))).sum();
        let of_key = if key.is_empty() { UNCAPPED } else { self.key_cap(key) };
        (cap.saturating_sub(kept) as u32).min(self.class_cap(class)).min(of_key)
    }

    pub fn total_reserved(&self) -> u64 {
        self.classes.values().map(|class| u64::from(class.reserved)).sum()
    }

    pub fn lowers_a_class_or_key_of(&self, old: &Self) -> bool {
        let mut keys = old.key_overrides.keys().chain(self.key_overrides.keys());
        old.classes.keys().any(|class| self.class_cap(class) < old.class_cap(class))
            || self.per_key_max.unwrap_or(UNCAPPED) < old.per_key_max.unwrap_or(UNCAPPED)
            || keys.any(|key| self.key_cap(key) < old.key_cap(key))
    }
}
