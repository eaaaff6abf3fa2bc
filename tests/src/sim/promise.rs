//! One limit's calls as the vendor counts them, in all and by class and key, and the caps that bind them.

use std::{collections::BTreeMap, sync::Arc};

use fleetcap_proto::SlotName;

use super::asked::{Field, Fields};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope<Name> {
    All,
    Class(Name),
    Key(Name),
}

#[derive(Clone, Default)]
pub struct Promise {
    /// Of the limit as it is, or as it last was.
    pub counts_cost: bool,
    /// In permits.
    pub in_flight: u32,
    pub by_scope: BTreeMap<Scope<Arc<str>>, u32>,
    /// Scopes that have had a call added, or a cap lowered, since they were last found within it.
    pub unchecked: Vec<Scope<Arc<str>>>,
    /// All that was asked for since the limit last bound every pod, oldest first. The loosest of them is promised.
    settings: Vec<Option<Fields>>,
    /// The last log index at which the limit did not exist.
    pub absent_at: u64,
}

impl<Name> Scope<Name> {
    pub fn map<T>(self, change: impl FnOnce(Name) -> T) -> Scope<T> {
        match self {
            Self::All => Scope::All,
            Self::Class(name) => Scope::Class(change(name)),
            Self::Key(name) => Scope::Key(change(name)),
        }
    }
}

impl Scope<Arc<str>> {
    pub fn includes(&self, name: &SlotName) -> bool {
        match self {
            Self::All => true,
            Self::Class(class) => *class == name.class,
            Self::Key(key) => *key == name.key,
        }
    }
}

pub fn scopes_of(name: &SlotName) -> impl Iterator<Item = Scope<Arc<str>>> {
    let class = (!name.class.is_empty()).then(|| Scope::Class(name.class.clone()));
    [Scope::All].into_iter().chain(class).chain(name.has_key().then(|| Scope::Key(name.key.clone())))
}

impl Promise {
    /// The sums can wrap only on a rate that observes, where they are not used.
    pub fn note_start(&mut self, name: &SlotName, permits: u32) {
        self.in_flight = self.in_flight.wrapping_add(permits);
        for scope in scopes_of(name) {
            self.by_scope.entry(scope).and_modify(|sum| *sum = sum.wrapping_add(permits)).or_insert(permits);
        }
        self.unchecked.extend(scopes_of(name));
    }

    pub fn note_end(&mut self, name: &SlotName, permits: u32) {
        self.in_flight = self.in_flight.wrapping_sub(permits);
        for scope in scopes_of(name) {
            let calls = self.by_scope.remove(&scope).unwrap_or(0).wrapping_sub(permits);
            self.by_scope.extend((calls > 0).then_some((scope, calls)));
        }
    }

    /// `asked` is `None` if the limit does not exist.
    pub fn follow(&mut self, asked: Option<&Fields>, is_binding: bool) {
        self.counts_cost = asked.map_or(self.counts_cost, |it| it.number(Field::CountsCost) == Some(1));
        if self.settings.last().is_none_or(|last| last.as_ref() != asked) {
            self.settings.push(asked.cloned());
        }
        if is_binding && self.settings.len() > 1 {
            self.settings.drain(..self.settings.len() - 1);
            self.unchecked = self.by_scope.keys().cloned().collect();
        }
    }

    pub fn bound(&self, scope: &Scope<Arc<str>>) -> u32 {
        self.settings.iter().map(|settings| bound_under(settings.as_ref(), scope)).max().unwrap_or(0)
    }

    /// The latest settings, if the limit exists.
    pub fn asked(&self) -> Option<&Fields> {
        self.settings.last()?.as_ref()
    }

    pub fn asked_bound(&self, scope: &Scope<Arc<str>>) -> u32 {
        bound_under(self.asked(), scope)
    }

    /// Whether the latest settings are what is promised, so that the limit may be called enforced.
    pub fn is_as_asked(&self) -> bool {
        let all = || self.settings.iter().flatten();
        let classes =
            all().flat_map(|it| it.classes().keys()).map(|class| Scope::Class(class.as_str().into()));
        let keys = all().flat_map(|it| it.keys().keys().map(String::as_str)).chain(["any other"]);
        let mut scopes = classes.chain(keys.map(|key| Scope::Key(key.into()))).chain([Scope::All]);
        let latest = self.asked();
        let holds = |settings: &Fields| settings.number(Field::Hold) == Some(1);
        scopes.all(|scope| self.bound(&scope) == bound_under(latest, &scope))
            && all().any(holds) == latest.is_some_and(holds)
    }
}

pub fn bound_under(settings: Option<&Fields>, scope: &Scope<Arc<str>>) -> u32 {
    let Some(settings) = settings else { return 0 };
    let own = match scope {
        _ if settings.number(Field::Observe) == Some(1) => return u32::MAX,
        Scope::All => None,
        Scope::Class(class) => settings.classes().get(&**class).map_or(Some(0), |class| class.max),
        Scope::Key(key) => settings.keys().get(&**key).copied().or(settings.number(Field::PerKey)),
    };
    own.into_iter().chain(settings.cap()).min().unwrap()
}
