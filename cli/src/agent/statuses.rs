//! A list of HTTP statuses, as a flag or in a file.

use std::str::FromStr;

use anyhow::Context;
use http::StatusCode;
use serde::Deserialize;

#[derive(Clone, Deserialize)]
#[serde(try_from = "Written")]
pub struct Statuses(pub Vec<StatusCode>);

#[derive(Deserialize)]
#[serde(untagged, expecting = "use a list of statuses, such as [429, 503]")]
enum Written {
    Number(i64),
    Text(String),
    List(Vec<Written>),
}

impl FromStr for Statuses {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let status = |word: &str| {
            let status =
                word.parse().ok().filter(|status: &StatusCode| (201..600).contains(&status.as_u16()));
            status.with_context(|| {
                format!("{word:?} is no status for pushback; use 201 to 599, such as 429,503, or none")
            })
        };
        let mut words = text.split([',', ' ']).filter(|word| !word.is_empty()).peekable();
        anyhow::ensure!(words.peek().is_some(), "it is empty; give statuses such as 429,503, or none");
        words.filter(|_| !text.eq_ignore_ascii_case("none")).map(status).collect::<Result<_, _>>().map(Self)
    }
}

impl TryFrom<Written> for Statuses {
    type Error = anyhow::Error;

    fn try_from(written: Written) -> anyhow::Result<Self> {
        written.into_text().parse()
    }
}

impl Written {
    fn into_text(self) -> String {
        match self {
            Self::Number(number) => number.to_string(),
            Self::Text(text) => text,
            Self::List(items) if items.is_empty() => "none".into(),
            Self::List(items) => items.into_iter().map(Self::into_text).collect::<Vec<_>>().join(","),
        }
    }
}
