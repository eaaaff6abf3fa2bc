//! Reads a YAML or JSON file, with errors that name the file, the line and the key.

use std::{fmt::Display, path::Path, str::FromStr};

use anyhow::anyhow;
use serde::{
    Deserialize, Deserializer,
    de::{DeserializeOwned, Error},
};
use serde_saphyr::Spanned;

/// Room for the most limits that one file may have.
const MAX_NODES: usize = 2_000_000;
const MAX_BYTES: usize = 8 << 20;

/// `-` is standard input.
pub fn read<T: DeserializeOwned>(path: &Path) -> anyhow::Result<T> {
    let (name, bytes) = (path.display(), crate::input::read(path, MAX_BYTES)?);

    // Many entries that share one anchor are what anchors are for. The other budgets still bound what they expand to.
    let options = serde_saphyr::options! { budget: serde_saphyr::budget! { enforce_alias_anchor_ratio: false, max_nodes: MAX_NODES, max_events: 2 * MAX_NODES } };
    let mut track = serde_path_to_error::Track::new();
    let parsed = serde_saphyr::with_deserializer_from_reader_with_options(&*bytes, options, |yaml| {
        T::deserialize(serde_path_to_error::Deserializer::new(yaml, &mut track))
    });
    parsed.map_err(|error| {
        let line = error.location().map(|at| format!(":{}", at.line())).unwrap_or_default();
        // `Spanned` puts a field of its own in the path.
        let key = track.path().to_string().replace(".value", "");
        let key = if key == "." { String::new() } else { format!("{key}: ") };
        anyhow!(
            "{name}{line}: {key}{}",
            error.without_snippet().render_with_formatter(&serde_saphyr::UserMessageFormatter)
        )
    })
}

/// `FILE:LINE`.
pub fn place_of<T>(path: &Path, entry: &Spanned<T>) -> String {
    format!("{}:{}", path.display(), entry.referenced.line())
}

/// Takes a value as the same flag would, quoted or not.
pub fn parsed<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(yaml: D) -> Result<Option<T>, D::Error> {
    let text = Option::<String>::deserialize(yaml)?;
    text.map(|text| {
        text.trim().parse().map_err(|problem| D::Error::custom(format!("{text:?} is not allowed: {problem}")))
    })
    .transpose()
}
