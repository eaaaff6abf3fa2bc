//! An address that has been checked.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr},
    str::FromStr,
};

use tonic::transport::{Endpoint, Uri};

/// A node's `HOST:PORT`. The host is resolved anew for each connection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address(Uri);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not an address; use HOST:PORT, such as 127.0.0.1:7400")]
pub struct BadAddress(String);

impl Address {
    /// Parses addresses separated by commas.
    pub fn parse_list(list: &str) -> Result<Vec<Self>, BadAddress> {
        list.split(',').map(str::parse).collect()
    }

    pub fn as_str(&self) -> &str {
        self.0.authority().map_or("", |authority| authority.as_str())
    }

    /// An IPv6 address comes without its brackets.
    pub fn host(&self) -> &str {
        self.0.host().unwrap_or_default().trim_matches(['[', ']'])
    }

    /// Its IP address, if only this machine can reach it.
    pub fn loopback(&self) -> Option<IpAddr> {
        match self.host() {
            "localhost" => Some(Ipv4Addr::LOCALHOST.into()),
            host => host.parse().ok().filter(IpAddr::is_loopback),
        }
    }

    pub fn port(&self) -> u16 {
        self.0.port_u16().unwrap_or_default()
    }

    pub fn endpoint(&self) -> Endpoint {
        Endpoint::from(self.0.clone())
    }
}

impl FromStr for Address {
    type Err = BadAddress;

    fn from_str(text: &str) -> Result<Self, BadAddress> {
        let bare = text.trim().trim_start_matches("http://").trim_end_matches('/');
        let uri = format!("http://{bare}").parse::<Uri>().ok().filter(|uri| {
            let only_authority = uri.authority().is_some_and(|authority| authority == bare);
            only_authority && !bare.contains('@') && uri.host() != Some("") && uri.port().is_some()
        });
        uri.map(Self).ok_or_else(|| BadAddress(text.to_owned()))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

#[test]
fn addresses_are_taken_as_people_type_them() {
    let list = Address::parse_list("a.example:1, http://127.0.0.1:2/ ,[::1]:3").unwrap();
    assert_eq!(
        list.iter().map(Address::as_str).collect::<Vec<_>>(),
        ["a.example:1", "127.0.0.1:2", "[::1]:3"]
    );
    for bad in ["", "host", ":7400", "host:port", "host:70000", "https://host:1", "host:1/path", "u@host:1"] {
        assert!(bad.parse::<Address>().is_err(), "{bad}");
    }
}
