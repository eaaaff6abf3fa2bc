//! Which terms of a lease an agent can obey. An agent ignores a term that it does not know, so it must say.

/// One bit for each. Those that this release does not know are kept, for a later one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capabilities(pub u64);

impl Capabilities {
    pub const NONE: Self = Self(0);
    pub const HOLD: Self = Self(1);
    pub const OBSERVE: Self = Self(2);
    pub const PUSHBACK: Self = Self(4);
    pub const RATES: Self = Self(8);
    pub const COSTS: Self = Self(16);
    pub const LINKS: Self = Self(32);
    /// What an agent that states none can do.
    pub const UNSTATED: Self = Self::HOLD.and(Self::OBSERVE);
    /// What this release's agent can do.
    pub const OURS: Self =
        Self::UNSTATED.and(Self::PUSHBACK).and(Self::RATES).and(Self::COSTS).and(Self::LINKS);

    pub const fn and(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub fn includes(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    pub fn from_field(field: Option<u64>) -> Self {
        field.map_or(Self::UNSTATED, Self)
    }
}
