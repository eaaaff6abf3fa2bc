//! One limit: its settings, and how far the fleet is from obeying them (R8).

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use fleetcap_proto::{
    LeaseId, LimitName, Version, Window,
    words::{Mode, OnOutage},
};

use super::{
    Patch, Settings, Spent,
    rates::{longer_of, stricter_of},
};
use crate::fault::Fault;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Limit {
    pub definition: Definition,
    /// The index of the log entry that last changed the definition.
    pub version: u64,
    pub loosest: Loosest,
    /// While a rate's window is changing: the settings that hold until that is enforced.
    pub earlier: Option<Box<Settings>>,
    /// A tombstone, which drains like a cap of 0 and is kept until no permit is out.
    pub deleted: bool,
    pub leases: BTreeSet<LeaseId>,
    /// By the index of the entry that they cool from.
    pub spent: BTreeMap<u64, Arc<[Spent]>>,
}

/// All that operators have asked of a limit.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Definition {
    pub settings: Settings,
    pub temporary: Option<Temporary>,
}

/// A change that ends by itself.
#[derive(Clone, Debug, PartialEq)]
pub struct Temporary {
    /// What the settings that it changed go back to.
    pub displaced: Patch,
    pub until_unix_ms: u64,
}

/// The loosest settings that some pod may still be acting on.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Loosest {
    /// The API calls this `promised`.
    pub cap: u32,
    pub on_outage: OnOutage,
    pub mode: Mode,
    pub has_higher_class_or_key_cap: bool,
    /// Set if links have been added: the longest that a call counts against one of them after it has begun.
    pub lacks_links_for: Option<Duration>,
}

impl Limit {
    pub fn settings(&self) -> &Settings {
        &self.definition.settings
    }

    /// Whether no pod can be acting on looser settings than the present ones.
    pub fn is_obeyed(&self) -> bool {
        self.earlier.is_none() && self.loosest == Loosest::of(self.settings())
    }

    /// What pods are held to.
    pub fn in_force(&self) -> Cow<'_, Settings> {
        let both = self.earlier.as_ref().map(|earlier| stricter_of(earlier, self.settings()));
        both.map_or(Cow::Borrowed(self.settings()), Cow::Owned)
    }

    /// The one in force. `None` unless the limit is a rate.
    pub fn window(&self) -> Option<Window> {
        let (earlier, asked) = (self.earlier.as_ref().and_then(|it| it.window()), self.settings().window()?);
        Some(earlier.map_or(asked, |earlier| longer_of(earlier, asked)))
    }

    /// Zero unless the limit is a rate.
    pub fn cooling(&self) -> Duration {
        self.window().map_or(Duration::ZERO, Window::cooling)
    }

    /// Whether pods may have begun calls that the rate must count, and that no spent permit stands for. Counts then
    /// show nothing until a whole window after the last pod has acknowledged the settings.
    pub fn awaits_a_window(&self) -> bool {
        let has_grown = self.earlier.as_ref().is_some_and(|earlier| earlier.window() != self.window());
        has_grown || (self.window().is_some() && self.loosest.mode > self.settings().mode)
    }

    /// How long the settings take to be enforced, once the last pod has acknowledged them.
    pub fn enforcement_delay(&self) -> Option<Duration> {
        self.awaits_a_window().then(|| self.cooling()).max(self.loosest.lacks_links_for)
    }

    /// Whether nothing is out, and nothing is being waited for.
    pub fn is_at_rest(&self) -> bool {
        self.leases.is_empty()
            && self.spent.is_empty()
            && (self.deleted || self.enforcement_delay().is_none())
    }

    /// Counts show that a cap is obeyed. Only a pod can say that it has stopped holding or observing, or has a longer
    /// window or a new link.
    pub fn awaits_acknowledgements(&self) -> bool {
        self.loosest.on_outage > self.settings().on_outage
            || self.loosest.mode > self.settings().mode
            || self.enforcement_delay().is_some()
    }

    /// `None` deletes it. A limit that is made over a tombstone inherits its leases, and what they may be acting on.
    ///
    /// `new_links` is the longest cooling time of the limits that it did not link to before, if there are any.
    pub(super) fn redefine(
        &mut self,
        version: u64,
        definition: Option<Definition>,
        new_links: Option<Duration>,
    ) {
        self.deleted = definition.is_none();
        let definition = definition.unwrap_or_else(|| {
            let (on_outage, mode) = (OnOutage::Stop, Mode::Enforce);
            let settings =
                Settings { on_outage, mode, also: BTreeSet::new(), ..self.settings().clone() }.with_cap(0);
            Definition { settings, temporary: None }
        });
        let (old, new) = (self.loosest, Loosest::of(&definition.settings));
        // A class that was added while the window changed is in force, and is not among the earlier settings.
        let lowers_one_in_force = definition.settings.lowers_a_class_or_key_of(&self.in_force());
        let before = self.earlier.take().unwrap_or_else(|| self.settings().clone().with_cap(old.cap).into());
        let windows = before.window().zip(definition.settings.window());
        // A pod that is cut off keeps its window, so until it is heard no cap may rise on the strength of another.
        let is_in_steps =
            windows.is_some_and(|(old, new)| old != new) && old.mode.max(new.mode) == Mode::Enforce;
        self.loosest = Loosest {
            cap: if is_in_steps { old.cap } else { old.cap.max(new.cap) },
            on_outage: old.on_outage.max(new.on_outage),
            mode: old.mode.max(new.mode),
            has_higher_class_or_key_cap: old.has_higher_class_or_key_cap
                || lowers_one_in_force
                || definition.settings.lowers_a_class_or_key_of(&before),
            lacks_links_for: old.lacks_links_for.max(new_links),
        };
        self.earlier = is_in_steps.then_some(before);
        self.definition = definition;
        self.version = version;
    }

    pub(super) fn mark_enforced(&mut self) {
        (self.loosest, self.earlier) = (Loosest::of(self.settings()), None);
    }
}

impl Loosest {
    fn of(settings: &Settings) -> Self {
        // Each lease records its own longest lifetime. Classes, keys, windows and links are compared when they change.
        let &Settings {
            max_concurrent: _,
            max_rate: _,
            rate_margin: _,
            on_outage,
            mode,
            lease_ttl: _,
            grace: _,
            classes: _,
            per_key_max: _,
            key_overrides: _,
            fairness: _,
            on_pushback: _,
            pushback_scope: _,
            max_pause: _,
            min_concurrent: _,
            counts: _,
            also: _,
        } = settings;
        Self {
            cap: settings.cap(),
            on_outage,
            mode,
            has_higher_class_or_key_cap: false,
            lacks_links_for: None,
        }
    }
}

impl Definition {
    /// A lasting change takes its settings out of any temporary one.
    pub(super) fn changed(self, patch: Patch) -> Self {
        let temporary =
            self.temporary.and_then(|it| Temporary::of(it.displaced.except(&patch), it.until_unix_ms));
        Self { settings: self.settings.with(patch), temporary }
    }

    /// A second temporary change moves the end of the first, but not what its settings go back to.
    pub(super) fn changed_until(self, patch: Patch, until_unix_ms: u64) -> Self {
        let displaced = self.displaced().or(Patch::from(self.settings.clone()).only(&patch));
        Self { settings: self.settings.with(patch), temporary: Temporary::of(displaced, until_unix_ms) }
    }

    /// A pipeline that applies its file every minute must not undo an emergency override, so that stays on top.
    pub(super) fn replaced(self, settings: Settings) -> Self {
        let (displaced, all) = (self.displaced(), Patch::from(settings));
        let temporary = self.temporary.map(|it| Temporary { displaced: all.clone().only(&displaced), ..it });
        Self { settings: self.settings.with(all.except(&displaced)), temporary }
    }

    /// The settings as they will be when any temporary change has ended.
    pub fn lasting(&self) -> Settings {
        self.settings.clone().with(self.displaced())
    }

    /// The limits that it links to now, and those that it will when any temporary change has ended.
    pub(super) fn links(&self) -> impl Iterator<Item = &LimitName> {
        let later = self.temporary.iter().filter_map(|temporary| temporary.displaced.also.as_ref());
        self.settings.also.iter().chain(later.flatten())
    }

    /// The oldest cluster version that can hold it.
    pub(super) fn version(&self) -> Version {
        self.displaced().version_to_revert().max(Patch::from(self.settings.clone()).version())
    }

    fn displaced(&self) -> Patch {
        self.temporary.as_ref().map(|temporary| temporary.displaced.clone()).unwrap_or_default()
    }
}

impl Temporary {
    fn of(displaced: Patch, until_unix_ms: u64) -> Option<Self> {
        (displaced != Patch::default()).then_some(Self { displaced, until_unix_ms })
    }
}

/// Pods hear of a change at different times, and meanwhile no cap could hold in both units. `old` may be a tombstone.
pub(super) fn check_counts(old: Option<&Limit>, new: &Settings) -> Result<(), Fault> {
    let Some(old) = old.filter(|old| old.settings().counts != new.counts) else { return Ok(()) };
    let counts = old.settings().counts;
    let problem = if old.deleted {
        format!(
            "a deleted limit of this name counted {counts}, and still has permits out; wait, or use another name"
        )
    } else {
        format!(
            "the limit counts {counts}, and that cannot change; keep counts: {counts}, or make another limit"
        )
    };
    Err(Fault::invalid("counts", problem))
}

pub(super) fn check_reservations(settings: &Settings) -> Result<(), Fault> {
    let (reserved, cap) = (settings.total_reserved(), settings.cap());
    if reserved > cap.into() {
        let setting =
            settings.max_rate.map_or(format!("max_concurrent is {cap}"), |it| format!("max_rate is {it}"));
        let problem = format!("they reserve {reserved} permits, and {setting}; reserve fewer");
        return Err(Fault::invalid("classes", problem));
    }
    Ok(())
}
