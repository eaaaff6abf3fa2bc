//! What the caller behind a stream may use, and how much of it.

use std::{collections::BTreeSet, sync::Arc};

use fleetcap_proto::LimitName;

use crate::{
    fault::Fault,
    state::{Limit, Limits},
};

#[derive(Clone, Debug, PartialEq)]
pub struct Access {
    /// Empty when there is no authentication.
    pub caller: Arc<str>,
    /// `None` means any.
    pub limits: Option<BTreeSet<String>>,
    /// Calls that name no class are in the class with the empty name.
    pub classes: Option<BTreeSet<String>>,
    pub max_leases: usize,
    pub max_keys: usize,
}

impl Default for Access {
    fn default() -> Self {
        Self {
            caller: Arc::default(),
            limits: None,
            classes: None,
            max_leases: usize::MAX,
            max_keys: usize::MAX,
        }
    }
}

impl Access {
    /// The right to use a limit extends to its links.
    pub fn allows_limit(&self, limit: &LimitName, all: &Limits) -> bool {
        self.limits.as_ref().is_none_or(|limits| {
            limits.contains(limit.as_str()) || limits.iter().any(|name| all.has_link(name, limit))
        })
    }

    /// `leases` is how many the caller has, over all its agents.
    pub(super) fn check_may_open(&self, limit: &LimitName, leases: usize, all: &Limits) -> Result<(), Fault> {
        let Self { caller, max_leases, .. } = self;
        if !self.allows_limit(limit, all) {
            return Err(Fault::Denied(format!("caller \"{caller}\" may not use the limit \"{limit}\"")));
        }
        if leases >= *max_leases {
            return Err(Fault::Exhausted(format!(
                "caller \"{caller}\" has its most leases, {max_leases}; see max_leases"
            )));
        }
        Ok(())
    }

    /// Among linked limits, a call names no class in those that lack its own.
    pub fn allows_class(&self, class: &str, limit: &LimitName, all: &Limits) -> bool {
        let Some(classes) = self.classes.as_ref().filter(|classes| !classes.contains(class)) else {
            return true;
        };
        let settings_of = |name: &LimitName| all.get(name).map(Limit::settings);
        let has_class =
            |name: &LimitName, class: &str| settings_of(name).is_some_and(|it| it.has_class(class));
        let is_taken_with = |name: &&LimitName| *name == limit || all.has_link(name.as_str(), limit);
        let called = all.linking_to(limit).chain([limit]).filter(is_taken_with);
        let mut together =
            called.flat_map(|name| settings_of(name).into_iter().flat_map(|it| &it.also).chain([name]));
        class.is_empty()
            && together.any(|other| classes.iter().any(|its| has_class(other, its) && !has_class(limit, its)))
    }

    /// What was opened with no authentication stays with its agent when that is turned on, and the other way round.
    pub fn may_act_for(&self, owner: &str) -> bool {
        owner.is_empty() || self.caller.is_empty() || *self.caller == *owner
    }
}
