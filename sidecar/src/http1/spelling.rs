//! What a head said that the `http` crate's types do not keep.

use bytes::{Bytes, BytesMut};
use http::{HeaderMap, HeaderName, header::MaxSizeReached};

#[derive(Clone, Default)]
pub struct Spelling {
    /// How names are spelt unless they are exceptions: `Content-Type`, or else `content-type`.
    title_case: bool,
    /// Such as `ETag`. Most heads have few or none, and then this costs nothing.
    exceptions: HeaderMap<Bytes>,
    /// A response's reason phrase, unless it was the usual one.
    pub reason: Option<Bytes>,
}

impl Spelling {
    /// A head's first name shows its style.
    pub fn like(first_name: &str) -> Self {
        Self {
            title_case: first_name.starts_with(|letter: char| letter.is_ascii_uppercase()),
            ..Self::default()
        }
    }

    pub fn with_reason(reason: &'static str) -> Self {
        Self { reason: Some(reason.into()), ..Self::default() }
    }

    pub fn note(&mut self, name: &HeaderName, spelt: &[u8]) -> Result<(), MaxSizeReached> {
        let mut starts_word = true;
        let is_usual = spelt.iter().all(|letter| {
            let wants_capital = std::mem::replace(&mut starts_word, *letter == b'-') && self.title_case;
            if wants_capital { !letter.is_ascii_lowercase() } else { !letter.is_ascii_uppercase() }
        });
        if !is_usual {
            self.exceptions.try_append(name, Bytes::copy_from_slice(spelt))?;
        }
        Ok(())
    }

    /// A name that is repeated may be spelt differently each time.
    pub fn exceptions(&self, name: &HeaderName) -> impl Iterator<Item = &Bytes> + use<'_> {
        self.exceptions.get_all(name).into_iter()
    }

    pub fn write(&self, name: &HeaderName, exception: Option<&Bytes>, to: &mut BytesMut) {
        let start = to.len();
        to.extend_from_slice(exception.map_or(name.as_ref(), |spelt| spelt));
        if self.title_case && exception.is_none() {
            let words = to[start..].split_mut(|letter| *letter == b'-');
            words.filter_map(<[u8]>::first_mut).for_each(u8::make_ascii_uppercase);
        }
    }
}
