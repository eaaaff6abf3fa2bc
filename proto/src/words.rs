//! The API's fields that are one of a few words. They are strings on the wire, so that JSON reads like YAML.

use strum::{Display, EnumString};

use crate::v1;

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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum Condition {
    Restored,
    Outdated,
    Observing,
    Outage,
    Lowering,
    Tightening,
    Paused,
    Saturated,
    Silent,
    Refusing,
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

    pub fn is(&self, condition: Condition) -> bool {
        self.condition.parse() == Ok(condition)
    }
}

impl v1::SetLimitRequest {
    pub fn serves_callers_in_order(&self) -> bool {
        self.fairness().parse() == Ok(Fairness::Callers)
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
