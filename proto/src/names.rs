//! Names and addresses that have been checked.

use std::{borrow::Borrow, fmt, str::FromStr, sync::Arc};

use tonic::transport::{Endpoint, Uri};

use crate::bounds::MAX_KEY_BYTES;

const MAX_NAME_BYTES: usize = 63;

/// A limit's name: 1 to 63 of `a-z 0-9 . _ -`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LimitName(Arc<str>);

/// Why a name or an address was refused.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadName {
    #[error("it is empty; use 1 to 63 of a-z 0-9 . _ -")]
    Empty,
    #[error("it is {0} bytes long; use 1 to 63 of a-z 0-9 . _ -")]
    TooLong(usize),
    #[error("{0:?} contains {1:?}; use 1 to 63 of a-z 0-9 . _ -")]
    Character(String, char),
    #[error("{0:?} is not an address; use HOST:PORT, such as 127.0.0.1:7400")]
    Address(String),
    #[error("it is {0} bytes long; a key is at most {MAX_KEY_BYTES}")]
    KeyTooLong(usize),
}

impl LimitName {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for LimitName {
    type Err = BadName;

    fn from_str(name: &str) -> Result<Self, BadName> {
        check_name(name).map(|()| Self(name.into()))
    }
}

fn check_name(name: &str) -> Result<(), BadName> {
    if name.is_empty() {
        return Err(BadName::Empty);
    }
    if name.len() > MAX_NAME_BYTES {
        return Err(BadName::TooLong(name.len()));
    }
    match name.chars().find(|c| !matches!(c, 'a'..='z' | '0'..='9' | '.' | '_' | '-')) {
        Some(bad) => Err(BadName::Character(name.to_owned(), bad)),
        None => Ok(()),
    }
}

impl Borrow<str> for LimitName {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for LimitName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

/// What a slot stands for. An empty class or key means none, and a class is named like a limit.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct SlotName {
    pub class: Arc<str>,
    pub key: Arc<str>,
}

impl SlotName {
    pub fn new(class: &str, key: &str) -> Result<Self, BadName> {
        if key.len() > MAX_KEY_BYTES {
            return Err(BadName::KeyTooLong(key.len()));
        }
        if !class.is_empty() {
            check_name(class)?;
        }
        Ok(Self::unchecked(class, key))
    }

    /// For names that were checked before they were stored.
    pub fn unchecked(class: &str, key: &str) -> Self {
        // The default takes no allocation.
        let shared = |text: &str| if text.is_empty() { Arc::default() } else { text.into() };
        Self { class: shared(class), key: shared(key) }
    }

    pub fn has_key(&self) -> bool {
        !self.key.is_empty()
    }

    pub fn is_default(&self) -> bool {
        self.class.is_empty() && self.key.is_empty()
    }
}

/// A node's `HOST:PORT`. The host is resolved anew for each connection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address(Uri);

impl Address {
    /// Parses addresses separated by commas.
    pub fn parse_list(list: &str) -> Result<Vec<Self>, BadName> {
        list.split(',').map(str::parse).collect()
    }

    pub fn as_str(&self) -> &str {
        self.0.authority().map_or("", |authority| authority.as_str())
    }

    /// An IPv6 address comes without its brackets.
    pub fn host(&self) -> &str {
        self.0.host().unwrap_or_default().trim_matches(['[', ']'])
    }

    pub fn endpoint(&self) -> Endpoint {
        Endpoint::from(self.0.clone())
    }
}

impl FromStr for Address {
    type Err = BadName;

    fn from_str(text: &str) -> Result<Self, BadName> {
        let bare = text.trim().trim_start_matches("http://").trim_end_matches('/');
        let uri = format!("http://{bare}").parse::<Uri>().ok().filter(|uri| {
            let only_authority = uri.authority().is_some_and(|authority| authority == bare);
            only_authority && !bare.contains('@') && uri.host() != Some("") && uri.port().is_some()
        });
        uri.map(Self).ok_or_else(|| BadName::Address(text.to_owned()))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bad_name_says_what_is_wrong_with_it() {
        assert!("fraud-vendor_2.eu".parse::<LimitName>().is_ok());
        assert!("a".repeat(63).parse::<LimitName>().is_ok());
        assert_eq!("".parse::<LimitName>(), Err(BadName::Empty));
        assert_eq!("a".repeat(64).parse::<LimitName>(), Err(BadName::TooLong(64)));
        assert_eq!("Fraud".parse::<LimitName>(), Err(BadName::Character("Fraud".into(), 'F')));
    }

    #[test]
    fn addresses_are_taken_as_people_type_them() {
        let list = Address::parse_list("a.example:1, http://127.0.0.1:2/ ,[::1]:3").unwrap();
        assert_eq!(
            list.iter().map(Address::as_str).collect::<Vec<_>>(),
            ["a.example:1", "127.0.0.1:2", "[::1]:3"]
        );
        for bad in
            ["", "host", ":7400", "host:port", "host:70000", "https://host:1", "host:1/path", "u@host:1"]
        {
            assert!(bad.parse::<Address>().is_err(), "{bad}");
        }
    }
}
