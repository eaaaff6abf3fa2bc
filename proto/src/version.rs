//! The version of what nodes say to each other and write in the log.
//!
//! Each release supports a range of versions. A cluster is at one, and moves up once all its members support the next.

use std::{fmt, str::FromStr};

/// On every request and response, as `OLDEST-NEWEST`. A caller that sends none, as grpcurl does, is served.
pub const HEADER: &str = "fleetcap-protocol";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub u32);

/// The versions that one side speaks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Spoken {
    pub oldest: Version,
    pub newest: Version,
}

impl Version {
    pub const FIRST: Self = Self(1);
    /// The log has the cluster's version, and each lease's capabilities.
    pub const CAPABILITIES: Self = Self(2);
    /// A limit has `fairness`.
    pub const FAIRNESS: Self = Self(2);
    /// The wait for a lease can be shortened, and a limit that observes has leases while a restore is waited out.
    pub const SHORTER_WAITS: Self = Self(2);
    /// One entry can lower many ceilings.
    pub const BATCHED_CEILINGS: Self = Self(2);
    /// A limit has `on_pushback`, and the settings that go with it.
    pub const PUSHBACK: Self = Self(3);
    /// A limit has `max_rate` and `rate_margin`, and a lease can be closed with permits that still cool.
    pub const RATES: Self = Self(4);
    /// A limit has `counts`, and a rate's classes and keys can have caps as high as its own.
    pub const COSTS: Self = Self(5);
    /// A limit has `also`.
    pub const LINKS: Self = Self(5);
    pub const NEWEST: Self = Self::LINKS;
}

impl Default for Version {
    fn default() -> Self {
        Self::FIRST
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl Spoken {
    pub const OURS: Self = Self { oldest: Version::FIRST, newest: Version::NEWEST };

    /// Fails unless this release speaks one of them.
    pub fn check(self) -> Result<(), String> {
        let (Self { oldest, newest }, ours) = (self, Self::OURS);
        if oldest <= ours.newest && newest >= ours.oldest {
            return Ok(());
        }
        Err(format!(
            "the caller speaks protocols {oldest} to {newest}, and this node {} to {}; upgrade the older one",
            ours.oldest, ours.newest
        ))
    }
}

impl FromStr for Spoken {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let version = |number: &str| number.parse().ok().map(Version);
        let range = text.split_once('-').and_then(|(oldest, newest)| version(oldest).zip(version(newest)));
        let (oldest, newest) =
            range.ok_or_else(|| format!("{HEADER}: use OLDEST-NEWEST, such as {}", Self::OURS))?;
        Ok(Self { oldest, newest })
    }
}

impl fmt::Display for Spoken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.oldest, self.newest)
    }
}

impl From<Spoken> for http::HeaderValue {
    fn from(spoken: Spoken) -> Self {
        spoken.to_string().try_into().expect("it is digits and a dash")
    }
}
