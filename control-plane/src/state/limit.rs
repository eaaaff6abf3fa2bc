//! One limit: its settings, and how far the fleet is from obeying them (R8).

use std::collections::BTreeSet;

use fleetcap_proto::{
    LeaseId, Version,
    words::{Mode, OnOutage},
};

use super::{Patch, Settings};
use crate::fault::Fault;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Limit {
    pub definition: Definition,
    /// The index of the log entry that last changed the definition.
    pub version: u64,
    pub loosest: Loosest,
    /// A tombstone, which drains like a cap of 0 and is kept until its leases are gone.
    pub deleted: bool,
    pub leases: BTreeSet<LeaseId>,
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
    pub max_concurrent: u32,
    pub on_outage: OnOutage,
    pub mode: Mode,
    pub has_higher_class_or_key_cap: bool,
}

impl Limit {
    pub fn settings(&self) -> &Settings {
        &self.definition.settings
    }

    /// Whether no pod can be acting on looser settings than the present ones.
    pub fn is_obeyed(&self) -> bool {
        self.loosest == Loosest::of(self.settings())
    }

    /// Counts show that a cap is obeyed. Only a pod can say that it has stopped holding or observing.
    pub fn awaits_acknowledgements(&self) -> bool {
        self.loosest.on_outage > self.settings().on_outage || self.loosest.mode > self.settings().mode
    }

    /// `None` deletes it. A limit that is made over a tombstone inherits its leases, and what they may be acting on.
    pub(super) fn redefine(&mut self, version: u64, definition: Option<Definition>) {
        self.deleted = definition.is_none();
        let definition = definition.unwrap_or_else(|| {
            let (on_outage, mode) = (OnOutage::Stop, Mode::Enforce);
            let settings = Settings { max_concurrent: 0, on_outage, mode, ..self.settings().clone() };
            Definition { settings, temporary: None }
        });
        let (old, new) = (self.loosest, Loosest::of(&definition.settings));
        self.loosest = Loosest {
            max_concurrent: old.max_concurrent.max(new.max_concurrent),
            on_outage: old.on_outage.max(new.on_outage),
            mode: old.mode.max(new.mode),
            has_higher_class_or_key_cap: old.has_higher_class_or_key_cap
                || definition.settings.lowers_a_class_or_key_of(self.settings()),
        };
        self.definition = definition;
        self.version = version;
    }

    pub(super) fn mark_enforced(&mut self) {
        self.loosest = Loosest::of(self.settings());
    }
}

impl Loosest {
    fn of(settings: &Settings) -> Self {
        // Each lease records its own longest lifetime. Classes and keys are compared when they change.
        let &Settings {
            max_concurrent,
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
        } = settings;
        Self { max_concurrent, on_outage, mode, has_higher_class_or_key_cap: false }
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

pub(super) fn check_reservations(settings: &Settings) -> Result<(), Fault> {
    let (reserved, cap) = (settings.total_reserved(), settings.max_concurrent);
    if reserved > cap.into() {
        let problem = format!("they reserve {reserved} permits, and max_concurrent is {cap}; reserve fewer");
        return Err(Fault::invalid("classes", problem));
    }
    Ok(())
}
