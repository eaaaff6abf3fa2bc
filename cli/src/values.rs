//! Values that are spelt alike in flags and in files.

use std::{
    net::{SocketAddr, ToSocketAddrs},
    str::FromStr,
    time::Duration,
};

use anyhow::{Context, ensure};

const LONGEST: Duration = Duration::from_secs(365 * 86_400);

#[derive(Clone, Copy, Debug)]
pub struct Time(pub Duration);

impl FromStr for Time {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        // humantime reads it as months.
        let has_bare_m = text.split(|c: char| !c.is_alphabetic()).any(|unit| unit == "M");
        ensure!(!has_bare_m, "M could mean minutes or months; write {} for minutes", text.to_lowercase());
        let time =
            humantime::parse_duration(text).ok().context("use a number with a unit, such as 10s or 500ms")?;
        ensure!(time <= LONGEST, "use at most a year");
        Ok(Self(time))
    }
}

/// A time, or `off`.
#[derive(Clone, Copy, Debug)]
pub struct Timeout(pub Option<Duration>);

impl FromStr for Timeout {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        if text == "off" {
            return Ok(Self(None));
        }
        let Time(time) = text.parse()?;
        ensure!(!time.is_zero(), "use a time above zero, or off");
        Ok(Self(Some(time)))
    }
}

/// `HOST:PORT`, or a port on loopback.
#[derive(Clone, Copy, Debug)]
pub struct Listen(pub SocketAddr);

impl FromStr for Listen {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let found = match text.trim_start_matches(':').parse::<u16>() {
            Ok(port) => Some(SocketAddr::from(([127, 0, 0, 1], port))),
            // Of `localhost`'s addresses, IPv4's is the one that every client tries.
            Err(_) => text.to_socket_addrs().ok().and_then(|found| found.min_by_key(SocketAddr::is_ipv6)),
        };
        found.map(Self).context("use HOST:PORT, such as 127.0.0.1:7402")
    }
}
