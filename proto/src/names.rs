//! Names that have been checked.

use std::{borrow::Borrow, fmt, str::FromStr, sync::Arc};

use crate::bounds::MAX_KEY_BYTES;

const MAX_NAME_BYTES: usize = 63;

/// A limit's name: 1 to 63 of `a-z 0-9 . _ -`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LimitName(Arc<str>);

/// Why a name was refused.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadName {
    #[error("it is empty; use 1 to 63 of a-z 0-9 . _ -")]
    Empty,
    #[error("it is {0} bytes long; use 1 to 63 of a-z 0-9 . _ -")]
    TooLong(usize),
    #[error("{0:?} contains {1:?}; use 1 to 63 of a-z 0-9 . _ -")]
    Character(String, char),
    #[error("it is {0} bytes long; a key is at most {MAX_KEY_BYTES}")]
    KeyTooLong(usize),
}

impl LimitName {
    /// For a name that was checked before it was stored.
    pub fn unchecked(name: &str) -> Self {
        Self(name.into())
    }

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
}
