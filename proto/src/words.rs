//! The API's fields that are one of a few words. They are strings on the wire, so that JSON reads like YAML.

use std::time::Duration;

use strum::{Display, EnumString};

use crate::{Version, timing::DEFAULT_MAX_PAUSE, v1};

/// In order from the strictest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Display, EnumString)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum Mode {
    #[default]
    Enforce,
    Observe,
}

/// In order from the strictest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Display, EnumString)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum OnOutage {
    #[default]
    Stop,
    Hold,
}

/// Who gets a contended permit, inside a class and key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Display, EnumString)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum Fairness {
    /// The pod that has fewest.
    #[default]
    Pods,
    /// The call that has waited longest.
    Callers,
}

/// How many permits a call takes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Display, EnumString)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum Counts {
    /// One.
    #[default]
    Calls,
    /// As many as its cost.
    Cost,
}

/// What the fleet does when the vendor pushes back.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Display, EnumString)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum OnPushback {
    #[default]
    Ignore,
    Pause,
    /// It pauses too.
    Adapt,
}

/// Which calls a pause stops.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Display, EnumString)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum PushbackScope {
    #[default]
    Limit,
    Key,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString)]
#[strum(serialize_all = "snake_case")]
pub enum Condition {
    Restored,
    Outdated,
    Observing,
    Outage,
    Lowering,
    Tightening,
    Paused,
    VendorPaused,
    Unanswered,
    TimingOut,
    Pushback,
    SlowVendor,
    Saturated,
    Silent,
    Refusing,
    HeldBack,
    Unused,
    Healthy,
}

/// How a lease's pod stands with the leader.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum Presence {
    Active,
    Silent,
    Unheard,
    Evicted,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum MemberRole {
    Leader,
    Follower,
    Learner,
    Unknown,
}

/// What the history says was done to a limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum Action {
    Created,
    Changed,
    Deleted,
    Reverted,
    Evicted,
}

// A newer node may send a word that is not known here.
impl v1::Limit {
    pub fn is_observing(&self) -> bool {
        self.mode.parse() == Ok(Mode::Observe)
    }

    pub fn serves_callers_in_order(&self) -> bool {
        self.fairness.parse() == Ok(Fairness::Callers)
    }

    pub fn counts_cost(&self) -> bool {
        self.counts.parse() == Ok(Counts::Cost)
    }

    pub fn is(&self, condition: Condition) -> bool {
        self.condition.parse() == Ok(condition)
    }
}

impl v1::SetLimitRequest {
    /// The same, with the settings that the first release lacks left out where they have their defaults.
    pub fn without_later_defaults(self) -> Self {
        Self {
            fairness: self.fairness.filter(|word| word.parse() != Ok(Fairness::default())),
            on_pushback: self.on_pushback.filter(|word| word.parse() != Ok(OnPushback::default())),
            pushback_scope: self.pushback_scope.filter(|word| word.parse() != Ok(PushbackScope::default())),
            max_pause: self.max_pause.filter(|time| Duration::try_from(*time) != Ok(DEFAULT_MAX_PAUSE)),
            min_concurrent: self.min_concurrent.filter(|calls| *calls != 1),
            counts: self.counts.filter(|word| word.parse() != Ok(Counts::default())),
            ..self
        }
    }

    /// Its newest setting that an older node would drop, and the cluster version that has it.
    pub fn newest_setting(&self) -> Option<(&'static str, Version)> {
        let given = self.clone().without_later_defaults();
        let settings = [
            (!given.also.is_empty(), "also", Version::LINKS),
            (given.counts.is_some(), "counts: cost", Version::COSTS),
            (given.max_rate.is_some(), "max_rate", Version::RATES),
            (given.rate_margin.is_some(), "rate_margin", Version::RATES),
            (given.on_pushback.is_some(), "on_pushback", Version::PUSHBACK),
            (given.pushback_scope.is_some(), "pushback_scope", Version::PUSHBACK),
            (given.max_pause.is_some(), "max_pause", Version::PUSHBACK),
            (given.min_concurrent.is_some(), "min_concurrent", Version::PUSHBACK),
            (given.fairness.is_some(), "fairness: callers", Version::FAIRNESS),
        ];
        settings.into_iter().find_map(|(is_given, name, version)| is_given.then_some((name, version)))
    }
}

impl v1::Lease {
    pub fn is(&self, presence: Presence) -> bool {
        self.state.parse() == Ok(presence)
    }
}

impl v1::Member {
    pub fn is(&self, role: MemberRole) -> bool {
        self.role.parse() == Ok(role)
    }
}

impl v1::LimitChange {
    pub fn is(&self, action: Action) -> bool {
        self.action.parse() == Ok(action)
    }
}
