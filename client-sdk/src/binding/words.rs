//! Reads the words that hosts use for outcomes and reasons. They are those of the metrics.

use std::time::Duration;

use crate::{Outcome, Reason};

/// Only `pushed_back` has a wait.
pub fn outcome_named(word: &str, wait: Option<Duration>) -> Result<Outcome, String> {
    match (word, wait) {
        ("pushed_back", wait) => Ok(Outcome::PushedBack(wait)),
        ("ok", None) => Ok(Outcome::Ok),
        ("failed", None) => Ok(Outcome::Failed),
        ("timed_out", None) => Ok(Outcome::TimedOut),
        _ if Outcome::NAMES.contains(&word) => {
            Err(format!("the outcome {word} takes no wait; only pushed_back does"))
        }
        _ => Err(format!("{word:?} is not an outcome; use one of {}", Outcome::NAMES.join(", "))),
    }
}

pub fn reason_named(word: &str) -> Result<Reason, String> {
    let all = || Reason::ALL.map(Reason::as_str).join(", ");
    let reason = Reason::ALL.into_iter().find(|reason| reason.as_str() == word);
    reason.ok_or_else(|| format!("{word:?} is not a reason; use one of {}", all()))
}
