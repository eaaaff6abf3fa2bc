//! Why a call gets no permit.

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Refusal {
    Full,
    QueueFull,
    WaitTimeout,
    Deadline,
    NoLease,
    UnknownLimit,
    UnknownClass,
    InvalidKey,
    Unauthorized,
    ShuttingDown,
    NoAnswer,
    Paused,
    RateExceeded,
    CostTooHigh,
    InvalidCost,
}

impl Refusal {
    /// In the order of their discriminants, so that one can be kept in an atomic.
    pub const ALL: [Self; 15] = [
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
}
