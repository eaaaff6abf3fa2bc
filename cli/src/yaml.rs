//! Reads a YAML or JSON file, with errors that name the file, the line and the key.

use std::{cell::RefCell, fmt::Display, path::Path, str::FromStr};

use anyhow::{anyhow, bail};
use serde::{
    Deserialize, Deserializer,
    de::{DeserializeOwned, Error},
};
use serde_saphyr::Spanned;

/// Room for the most limits that one file may have.
const MAX_NODES: usize = 2_000_000;
const MAX_DOCUMENTS: usize = 100_000;
const MAX_BYTES: usize = 8 << 20;

thread_local! {
    /// Where in a document the last error was. The parser's own error has no room for it.
    static FAILED_KEY: RefCell<String> = RefCell::default();
}

/// Notes the key of an error in `FAILED_KEY`.
struct Tracked<T>(T);

/// A file that has one document. `-` is standard input.
pub fn read<T: DeserializeOwned>(path: &Path) -> anyhow::Result<T> {
    match <[T; 1]>::try_from(read_documents(path)?) {
        Ok([only]) => Ok(only),
        Err(all) if all.is_empty() => bail!("{}: it is empty", path.display()),
        Err(all) => {
            bail!("{}: it has {} documents; join them into one, with no ---", path.display(), all.len())
        }
    }
}

/// Empty documents are left out.
pub fn read_documents<T: DeserializeOwned>(path: &Path) -> anyhow::Result<Vec<T>> {
    let (name, bytes) = (path.display(), crate::input::read(path, MAX_BYTES)?);
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    let line_with = |is_it: &dyn Fn(&str) -> bool| text.lines().position(is_it).map(|index| index + 1);
    if text.contains('\0') {
        bail!("{name}: it is a binary file; give YAML or JSON, saved as UTF-8");
    }
    if let Some(line) = line_with(&|line| is_malformed && line.contains(char::REPLACEMENT_CHARACTER)) {
        bail!("{name}:{line}: it is not UTF-8 text; save it as UTF-8");
    }
    // YAML takes such a space for the start of a key, which may be a valid one.
    if let Some(line) = line_with(&|line| line.trim_ascii_start().starts_with(is_odd_space)) {
        bail!(
            "{name}:{line}: the indent has a no-break space, or another that is not plain; use ordinary spaces"
        );
    }

    // Many entries that share one anchor are what anchors are for. The other budgets still bound what they expand to.
    let budget = serde_saphyr::budget! {
        enforce_alias_anchor_ratio: false,
        max_nodes: MAX_NODES,
        max_events: 2 * MAX_NODES,
        max_documents: MAX_DOCUMENTS,
    };
    let parsed =
        serde_saphyr::from_str_multiple_with_options(&text, serde_saphyr::options! { budget: budget });
    let documents: Vec<Tracked<T>> = parsed.map_err(|error| {
        let (line, key) = (error.location().map(|at| at.line() as usize), FAILED_KEY.take());
        if let Some(line) = slashed_comment(&text, line) {
            return anyhow!("{name}:{line}: // does not start a comment here; use #");
        }
        if let Some(line) = line.filter(|line| has_odd_space_after_key(&text, *line)) {
            return anyhow!("{name}:{line}: a key is followed by a no-break space, or another that is not plain; use an ordinary one");
        }
        let place = error.location().map(|at| format!(" at line {}, column {}", at.line(), at.column()));
        let line = line.map(|line| format!(":{line}")).unwrap_or_default();
        let problem = error.without_snippet().render_with_formatter(&serde_saphyr::UserMessageFormatter);
        let problem = problem.replace("expected sequence start", "it must be a list; put it in [brackets]");
        anyhow!("{name}{line}: {key}{}", problem.trim_end_matches(&place.unwrap_or_default()))
    })?;
    Ok(documents.into_iter().map(|Tracked(document)| document).collect())
}

fn is_odd_space(c: char) -> bool {
    c.is_whitespace() && !c.is_ascii()
}

/// YAML then reads the key and its value as one text, and may fail only on the next line.
fn has_odd_space_after_key(text: &str, error_line: usize) -> bool {
    let mut nearby = text.lines().take(error_line).skip(error_line.saturating_sub(2));
    nearby.any(|line| line.split(':').skip(1).any(|value| value.starts_with(is_odd_space)))
}

/// The line of a `//` comment that explains an error. YAML reads one as text, and may fail only on a nearby line.
fn slashed_comment(text: &str, error_line: Option<usize>) -> Option<usize> {
    let is_it = |(number, line): &(usize, &str)| {
        let code = line.split('#').next().unwrap_or_default();
        code.trim_start().starts_with("//")
            || code.contains(" //") && error_line.is_some_and(|at| at.abs_diff(*number) <= 1)
    };
    (1..).zip(text.lines()).find(is_it).map(|(number, _)| number)
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Tracked<T> {
    fn deserialize<D: Deserializer<'de>>(yaml: D) -> Result<Self, D::Error> {
        serde_path_to_error::deserialize(yaml).map(Self).map_err(|error| {
            // `Spanned` puts a field of its own in the path.
            let key = error.path().to_string().replace(".value", "");
            FAILED_KEY.set(if key == "." { String::new() } else { format!("{key}: ") });
            error.into_inner()
        })
    }
}

/// `FILE:LINE`.
pub fn place_of<T>(path: &Path, entry: &Spanned<T>) -> String {
    format!("{}:{}", path.display(), entry.referenced.line())
}

/// Takes a value as the same flag would, quoted or not.
pub fn parsed<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(yaml: D) -> Result<Option<T>, D::Error> {
    let text = Option::<String>::deserialize(yaml)?;
    text.map(|text| {
        text.trim().parse().map_err(|problem: T::Err| {
            let (value, problem) = (format!("{text:?}"), problem.to_string());
            D::Error::custom(if problem.starts_with(&value) {
                problem
            } else {
                format!("{value} is not allowed: {problem}")
            })
        })
    })
    .transpose()
}
