//! One limit's calls as the vendor counts them, in all and by class and key, and the caps that bind them.

use std::{collections::BTreeMap, sync::Arc};

use fleetcap_control_plane::state::Limit;
use fleetcap_proto::{SlotName, internal::LimitRecord};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part<Name> {
    All,
    Class(Name),
    Key(Name),
}

#[derive(Clone, Default)]
pub struct Promise {
    pub in_flight: u32,
    pub by_part: BTreeMap<Part<Arc<str>>, u32>,
    /// Parts that have had a call added, or a cap lowered, since they were last found within it.
    pub unchecked: Vec<Part<Arc<str>>>,
    /// Every version of the settings since the limit was last obeyed. The loosest of them binds.
    settings: Vec<LimitRecord>,
    /// The last log index at which the limit did not exist.
    pub absent_at: u64,
}

impl<Name> Part<Name> {
    pub fn map<T>(self, change: impl FnOnce(Name) -> T) -> Part<T> {
        match self {
            Self::All => Part::All,
            Self::Class(name) => Part::Class(change(name)),
            Self::Key(name) => Part::Key(change(name)),
        }
    }
}

pub fn parts_of(name: &SlotName) -> impl Iterator<Item = Part<Arc<str>>> {
    let class = (!name.class.is_empty()).then(|| Part::Class(name.class.clone()));
    [Part::All].into_iter().chain(class).chain(name.has_key().then(|| Part::Key(name.key.clone())))
}

impl Promise {
    pub fn note_start(&mut self, name: &SlotName) {
        self.in_flight += 1;
        parts_of(name).for_each(|part| *self.by_part.entry(part).or_default() += 1);
        self.unchecked.extend(parts_of(name));
    }

    pub fn note_end(&mut self, name: &SlotName) {
        self.in_flight -= 1;
        for part in parts_of(name) {
            let calls = self.by_part.remove(&part).unwrap() - 1;
            self.by_part.extend((calls > 0).then_some((part, calls)));
        }
    }

    pub fn follow(&mut self, limit: Option<&Limit>) {
        let current = limit.map(|limit| limit.record.clone()).unwrap_or_default();
        if self.settings.last() == Some(&current) {
            return;
        }
        if limit.is_none_or(Limit::is_obeyed) {
            self.settings.clear();
        }
        self.settings.push(current);
        self.unchecked = self.by_part.keys().cloned().collect();
    }

    /// It reads the settings for itself, so that it shares nothing with the ledger that it judges.
    pub fn bound(&self, part: &Part<Arc<str>>) -> u32 {
        let under = |settings: &LimitRecord| match part {
            _ if settings.observe => None,
            Part::All => Some(settings.max_concurrent),
            Part::Class(class) => settings.classes.get(&**class).map_or(Some(0), |class| class.max),
            Part::Key(key) => settings.key_overrides.get(&**key).copied().or(settings.per_key_max),
        };
        self.settings.iter().map(|settings| under(settings).unwrap_or(u32::MAX)).max().unwrap_or(0)
    }
}
