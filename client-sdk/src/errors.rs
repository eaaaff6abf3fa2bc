//! Why a call was not made, or not finished.

use std::{fmt, sync::Arc, time::Duration};

use fleetcap_agent::pool;
use fleetcap_proto::v1;

/// A call was refused, and so never made.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("limit {limit:?} refused the call ({reason}): {}", self.explanation())]
pub struct Refusal {
    pub(crate) limit: Arc<str>,
    pub(crate) reason: Reason,
    pub(crate) cap: Option<Cap>,
    pub(crate) retry_after: Option<Duration>,
    /// Set if the limit counts cost.
    pub(crate) max_cost: Option<u32>,
}

impl Refusal {
    /// Why.
    pub fn reason(&self) -> Reason {
        self.reason
    }

    /// The name of the limit that refused it: the bulkhead's own, or one of its links.
    pub fn limit(&self) -> &str {
        &self.limit
    }

    /// Which cap the call met, for `full`, `rate_exceeded`, `queue_full` and `wait_timeout`. It is `None` for other
    /// reasons, and when no leader has said which.
    pub fn cap(&self) -> Option<Cap> {
        self.cap
    }

    /// For `paused`: how much of the pause was left when the call was refused. For a rate that is used up: how soon it
    /// should have room. Another caller may take that room first.
    pub fn retry_after(&self) -> Option<Duration> {
        self.retry_after
    }

    pub(crate) fn explanation(&self) -> String {
        let no_room_for_cost = match self.cap {
            None | Some(Cap::Limit) => "it has no room for the call's cost",
            Some(Cap::Class) => "the class has no room for the call's cost",
            Some(Cap::Key) => "the key has no room for the call's cost",
            Some(Cap::Pod) => "this pod has too few permits free",
        };
        let full = match self.cap {
            _ if self.max_cost.is_some() => no_room_for_cost,
            None | Some(Cap::Limit) => "it is at its cap",
            Some(Cap::Class) => "the class is at its cap",
            Some(Cap::Key) => "the key is at its cap",
            Some(Cap::Pod) => "this pod has no permit free",
        };
        let text = match self.reason {
            Reason::Full => full,
            Reason::RateExceeded if self.max_cost.is_some() => return format!("{full} in this window"),
            Reason::RateExceeded => match self.cap {
                Some(Cap::Class) => "the class has used up its calls for this window",
                Some(Cap::Key) => "the key has used up its calls for this window",
                _ => "its calls for this window are used up",
            },
            Reason::QueueFull => return format!("{full} and the queue is full"),
            Reason::WaitTimeout if self.cap.is_some() => return format!("no permit came in time; {full}"),
            Reason::WaitTimeout => "no permit came in time",
            Reason::NoLease => "the control plane has not been reached in time",
            Reason::NoAnswer => "the control plane did not answer in time",
            Reason::Paused => "the vendor has asked for a pause",
            Reason::UnknownLimit => {
                "it does not exist; check the name, or create it with `fleetcap limit set`"
            }
            Reason::Deadline => "too little of the caller's deadline is left",
            Reason::UnknownClass => {
                "it has no such class; check the name, or add it with `fleetcap limit set`"
            }
            Reason::InvalidKey => "the key is longer than 256 bytes",
            Reason::Unauthorized => "the control plane does not accept this client's credentials for it",
            Reason::CostTooHigh => match self.max_cost {
                Some(most) => return format!("the call's cost is over {most}, so it can never fit"),
                None => "the call's cost can never fit",
            },
            Reason::InvalidCost => "the cost header must appear once, with a whole number",
            Reason::ShuttingDown => "the client is shutting down",
        };
        text.into()
    }
}

/// The cap that a refused call met. It displays as one word, such as `key`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Cap {
    /// The limit's `max_concurrent` or `max_rate`, less what is reserved for other classes.
    Limit,
    /// The `max` of the call's class.
    Class,
    /// The cap of the call's key.
    Key,
    /// The pod's `local_cap`. For [`try_acquire`](crate::Bulkhead::try_acquire), also the permits that the pod has.
    Pod,
}

impl Cap {
    /// The word in the `Fleetcap-Cap` header, such as `key`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Limit => "limit",
            Self::Class => "class",
            Self::Key => "key",
            Self::Pod => "pod",
        }
    }

    pub(crate) fn of(cap: v1::Cap) -> Option<Self> {
        match cap {
            v1::Cap::Unspecified => None,
            v1::Cap::Limit => Some(Self::Limit),
            v1::Cap::Class => Some(Self::Class),
            v1::Cap::Key => Some(Self::Key),
            v1::Cap::Pod => Some(Self::Pod),
        }
    }
}

impl fmt::Display for Cap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

/// Why a call was refused. It displays as the word used in metrics, such as `no_lease`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reason {
    /// The limit, the class, the key or the pod is at its cap. [`Refusal::cap`] says which.
    Full,
    /// The limit is at its cap, and so is the bulkhead's queue.
    QueueFull,
    /// The call waited in the queue for as long as it may.
    WaitTimeout,
    /// Too little of the caller's deadline is left.
    Deadline,
    /// The control plane has not been reached in time.
    NoLease,
    /// There is no limit of that name. Once it is created, calls are admitted.
    UnknownLimit,
    /// The limit has no class of that name. Once it has, calls are admitted.
    UnknownClass,
    /// The key is longer than 256 bytes.
    InvalidKey,
    /// The control plane does not accept this client's credentials, or not for this limit or class.
    Unauthorized,
    /// The client is shutting down.
    ShuttingDown,
    /// The pod has a lease, but no leader answered its borrow in time. The limit may have had room.
    NoAnswer,
    /// The vendor has asked the fleet to wait. [`Refusal::retry_after`] says how much longer.
    Paused,
    /// The limit is a rate, and its window is used up. [`Refusal::retry_after`] says when there should be room.
    RateExceeded,
    /// The call costs more than the limit, its class or its key could ever grant.
    CostTooHigh,
    /// The request's [cost header](crate::layer::HttpLayer::cost_header) does not hold one whole number.
    InvalidCost,
}

impl Reason {
    pub(crate) const ALL: [Self; 15] = [
        Self::Full,
        Self::QueueFull,
        Self::WaitTimeout,
        Self::Deadline,
        Self::NoLease,
        Self::UnknownLimit,
        Self::UnknownClass,
        Self::InvalidKey,
        Self::Unauthorized,
        Self::ShuttingDown,
        Self::NoAnswer,
        Self::Paused,
        Self::RateExceeded,
        Self::CostTooHigh,
        Self::InvalidCost,
    ];

    /// The word used in metrics, such as `no_lease`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Full => "full",
            Self::QueueFull => "queue_full",
            Self::WaitTimeout => "wait_timeout",
            Self::Deadline => "deadline",
            Self::NoLease => "no_lease",
            Self::UnknownLimit => "unknown_limit",
            Self::UnknownClass => "unknown_class",
            Self::InvalidKey => "invalid_key",
            Self::Unauthorized => "unauthorized",
            Self::ShuttingDown => "shutting_down",
            Self::NoAnswer => "no_answer",
            Self::Paused => "paused",
            Self::RateExceeded => "rate_exceeded",
            Self::CostTooHigh => "cost_too_high",
            Self::InvalidCost => "invalid_cost",
        }
    }

    pub(crate) fn of(refusal: pool::Refusal) -> Self {
        use pool::Refusal::*;
        match refusal {
            Full => Self::Full,
            QueueFull => Self::QueueFull,
            WaitTimeout => Self::WaitTimeout,
            Deadline => Self::Deadline,
            NoLease => Self::NoLease,
            UnknownLimit => Self::UnknownLimit,
            UnknownClass => Self::UnknownClass,
            InvalidKey => Self::InvalidKey,
            Unauthorized => Self::Unauthorized,
            ShuttingDown => Self::ShuttingDown,
            NoAnswer => Self::NoAnswer,
            Paused => Self::Paused,
            RateExceeded => Self::RateExceeded,
            CostTooHigh => Self::CostTooHigh,
            InvalidCost => Self::InvalidCost,
        }
    }

    pub(crate) fn is_for_want_of_room(self) -> bool {
        matches!(self, Self::Full | Self::RateExceeded | Self::QueueFull | Self::WaitTimeout)
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

/// Why fleetcap ended a call that it had started. The other side may have acted on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[non_exhaustive]
pub enum Abort {
    /// It ran for longer than the bulkhead's timeout, or past its deadline.
    #[error("the call was cut short (timed_out): it outran its timeout or deadline")]
    TimedOut,
    /// Its permit was about to go to another pod.
    #[error("the call was cut short (lease_lost): its permit was about to go to another pod")]
    LeaseLost,
}

impl Abort {
    /// The word used in metrics, such as `lease_lost`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::TimedOut => "timed_out",
            Self::LeaseLost => "lease_lost",
        }
    }
}

/// Why [`Bulkhead::run`](crate::Bulkhead::run) has no result. The call's own error is part of its result.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RunError {
    /// The call was never made.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// The call was started, and then cancelled.
    #[error(transparent)]
    Aborted(#[from] Abort),
}

/// A client or a thread pool could not be made. An unreachable control plane is no such error.
#[derive(Debug, thiserror::Error)]
#[error("cannot set fleetcap up: {0}")]
pub struct ConfigError(pub(crate) String);
