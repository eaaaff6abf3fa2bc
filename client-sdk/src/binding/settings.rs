//! Reads settings that are given as names and text, so that a new one changes no function of the C ABI.

use std::time::{Duration, Instant};

use fleetcap_proto::bounds::{DEFAULT_MAX_WAIT, DEFAULT_QUEUE_LIMIT};

use crate::{Bulkhead, Client, ConfigError, builder::error};

pub fn client<'a>(settings: impl IntoIterator<Item = (&'a str, &'a str)>) -> Result<Client, ConfigError> {
    let (mut builder, mut is_local, mut cert, mut key) = (Client::builder(), false, None, None);
    for (name, value) in settings {
        builder = match (name, name.split_once('.')) {
            ("servers", _) => builder.servers(value),
            ("name", _) => builder.name(value),
            ("token", _) => builder.token(value),
            ("token_file", _) => builder.token_file(value),
            ("tls_ca", _) => builder.tls_ca(value),
            ("tls_server_name", _) => builder.tls_server_name(value),
            ("cancel_linger", _) => builder.cancel_linger(seconds(name, value)?),
            ("long_hold", _) => builder.long_hold(seconds(name, value)?),
            (_, Some(("local_cap", limit))) => builder.local_cap(limit, count(name, value)?),
            (_, Some(("outage_cap", limit))) => builder.outage_cap(limit, count(name, value)?),
            _ => {
                match name {
                    "tls_cert" => cert = Some(value),
                    "tls_key" => key = Some(value),
                    "local" => is_local = flag(name, value)?,
                    _ => return Err(unknown(name, "client")),
                }
                builder
            }
        };
    }
    let builder = match (cert, key) {
        (Some(cert), Some(key)) => builder.tls_identity(cert, key),
        (None, None) => builder,
        _ => return Err(error("tls_cert", "give both it and tls_key, or neither")),
    };
    if is_local { builder.build_local() } else { builder.build() }
}

/// As in the sidecar, either of `queue_limit` and `max_wait` is enough to give a bulkhead a queue.
pub fn bulkhead<'a>(
    mut bulkhead: Bulkhead,
    settings: impl IntoIterator<Item = (&'a str, &'a str)>,
) -> Result<Bulkhead, ConfigError> {
    let (mut queue_limit, mut max_wait) = (None, None);
    for (name, value) in settings {
        match name {
            "class" => bulkhead = bulkhead.with_class(value),
            "key" => bulkhead = bulkhead.with_key(value),
            "cost" => bulkhead = bulkhead.with_cost(count(name, value)?),
            "borrow_wait" => bulkhead = bulkhead.with_borrow_wait(seconds(name, value)?),
            "min_time_left" => bulkhead = bulkhead.with_min_time_left(seconds(name, value)?),
            "time_left" => bulkhead.deadline = Instant::now().checked_add(seconds(name, value)?),
            "queue_limit" => queue_limit = Some(count(name, value)? as usize),
            "max_wait" => max_wait = Some(seconds(name, value)?),
            _ => return Err(unknown(name, "bulkhead")),
        }
    }
    let waits = bulkhead.waits;
    let (old_limit, old_wait) = match waits.queue_limit {
        0 if queue_limit.is_none() && max_wait.is_none() => return Ok(bulkhead),
        0 => (DEFAULT_QUEUE_LIMIT as usize, DEFAULT_MAX_WAIT),
        _ => (waits.queue_limit, waits.max_wait),
    };
    Ok(bulkhead.with_queue(queue_limit.unwrap_or(old_limit), max_wait.unwrap_or(old_wait)))
}

/// One too long to count is as long as can be.
pub fn duration(seconds: f64) -> Option<Duration> {
    (seconds >= 0.0).then(|| Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
}

fn seconds(name: &str, value: &str) -> Result<Duration, ConfigError> {
    let problem = || error(name, format!("{value:?} is not allowed; use a number of seconds, from 0"));
    value.parse().ok().and_then(duration).ok_or_else(problem)
}

/// One too large to count is as large as can be.
fn count(name: &str, value: &str) -> Result<u32, ConfigError> {
    match value.parse::<u32>() {
        Ok(count) => Ok(count),
        Err(problem) if *problem.kind() == std::num::IntErrorKind::PosOverflow => Ok(u32::MAX),
        Err(_) => Err(error(name, format!("{value:?} is not allowed; use a whole number, from 0"))),
    }
}

fn flag(name: &str, value: &str) -> Result<bool, ConfigError> {
    value.parse().map_err(|_| error(name, format!("{value:?} is not allowed; use true or false")))
}

pub(super) fn unknown(name: &str, of: &str) -> ConfigError {
    error(&format!("{name:?}"), format!("a {of} has no such setting"))
}
