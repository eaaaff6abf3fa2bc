//! Why a call was not made, or not finished.

use std::{fmt, sync::Arc};

/// A call was refused, and so never made.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("limit {limit:?} refused the call ({reason}): {}", reason.explanation())]
pub struct Refusal {
    pub(crate) limit: Arc<str>,
    pub(crate) reason: Reason,
}

impl Refusal {
    /// Why.
    pub fn reason(&self) -> Reason {
        self.reason
    }

    /// The name of the limit that refused it.
    pub fn limit(&self) -> &str {
        &self.limit
    }
}

/// Why a call was refused. It displays as the word used in metrics, such as `no_lease`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reason {
    /// The limit, the class, the key or the pod is at its cap.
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
}

impl Reason {
    pub(crate) const ALL: [Self; 10] = [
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
        }
    }

    pub(crate) fn of(refusal: fleetcap_agent::pool::Refusal) -> Self {
        use fleetcap_agent::pool::Refusal::*;
        match refusal {
            Full => Self::Full,
            NoLease => Self::NoLease,
            UnknownLimit => Self::UnknownLimit,
            UnknownClass => Self::UnknownClass,
            Unauthorized => Self::Unauthorized,
            ShuttingDown => Self::ShuttingDown,
        }
    }

    pub(crate) fn explanation(self) -> &'static str {
        match self {
            Self::Full => "it is at its cap",
            Self::QueueFull => "it is at its cap and the queue is full",
            Self::WaitTimeout => "no permit came in time",
            Self::NoLease => "the control plane has not been reached in time",
            Self::UnknownLimit => "it does not exist; check the name, or create it with `fleetcap limit set`",
            Self::Deadline => "too little of the caller's deadline is left",
            Self::UnknownClass => "it has no such class; check the name, or add it with `fleetcap limit set`",
            Self::InvalidKey => "the key is longer than 256 bytes",
            Self::Unauthorized => "the control plane does not accept this client's credentials for it",
            Self::ShuttingDown => "the client is shutting down",
        }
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
