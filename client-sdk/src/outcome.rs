//! How a call ended, and how to read that from an HTTP or gRPC response.

use std::time::{Duration, SystemTime};

use fleetcap_agent::pool::Mishap;
use http::{
    HeaderMap, HeaderName, StatusCode,
    header::{DATE, RETRY_AFTER},
};

use crate::Reason;

pub const PUSHBACK_STATUSES: [StatusCode; 2] =
    [StatusCode::TOO_MANY_REQUESTS, StatusCode::SERVICE_UNAVAILABLE];
pub const RETRY_AFTER_MS: HeaderName = HeaderName::from_static("retry-after-ms");
pub const REJECTED: HeaderName = HeaderName::from_static("fleetcap-rejected");
pub const ABORTED: HeaderName = HeaderName::from_static("fleetcap-aborted");
pub const GRPC_STATUS: HeaderName = HeaderName::from_static("grpc-status");
const GRPC_PUSHBACK_MS: HeaderName = HeaderName::from_static("grpc-retry-pushback-ms");

/// How a call ended. Every outcome is counted, and the limit's `on_pushback` says what else the fleet does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Outcome {
    /// The vendor took the call, even if its answer was "not found".
    Ok,
    /// The vendor turned the call away for want of room, with the wait that it asked for, if any. A wait can pause
    /// the fleet. With none, or with zero, the call can lower the soft target.
    PushedBack(Option<Duration>),
    /// The call went wrong in a way that says nothing about the vendor's load.
    Failed,
    /// The vendor did not answer in time. That can lower the soft target.
    TimedOut,
}

impl Outcome {
    pub(crate) const NAMES: [&str; 4] = ["ok", "pushed_back", "failed", "timed_out"];

    /// Reads a response as [`HttpLayer`](crate::layer::HttpLayer) does by default: 429 and 503 are pushback, with the
    /// wait in `retry-after-ms` or `Retry-After`, and any other 5xx is a failure.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use fleetcap_sdk::Outcome;
    /// let response = http::Response::builder().status(429).header("Retry-After", "30").body(()).unwrap();
    /// let outcome = Outcome::of_response(response.status(), response.headers());
    /// assert_eq!(outcome, Outcome::PushedBack(Some(Duration::from_secs(30))));
    /// ```
    pub fn of_response(status: StatusCode, headers: &HeaderMap) -> Self {
        Self::of_head(status, headers, &PUSHBACK_STATUSES)
    }

    pub(crate) fn of_head(status: StatusCode, headers: &HeaderMap, pushback: &[StatusCode]) -> Self {
        match () {
            () if pushback.contains(&status) => Self::turned_away(headers),
            () if status.is_server_error() => Self::Failed,
            () => Self::of_grpc_status(headers),
        }
    }

    /// From trailers, or from the head of a response that has nothing else.
    pub(crate) fn of_grpc_status(headers: &HeaderMap) -> Self {
        match headers.get(GRPC_STATUS).map(|code| code.as_bytes()) {
            // RESOURCE_EXHAUSTED
            Some(b"8") => Self::turned_away(headers),
            // UNKNOWN, DEADLINE_EXCEEDED, INTERNAL, UNAVAILABLE and DATA_LOSS
            Some(b"2" | b"4" | b"13" | b"14" | b"15") => Self::Failed,
            _ => Self::Ok,
        }
    }

    /// Another fleetcap sends `Retry-After: 1` with most refusals, which is no reason to stop a whole fleet.
    fn turned_away(headers: &HeaderMap) -> Self {
        let refused_for =
            headers.get(REJECTED).map(|word| Reason::ALL.into_iter().find(|it| word == it.as_str()));
        match refused_for {
            _ if headers.contains_key(ABORTED) => Self::Failed,
            None | Some(Some(Reason::Paused | Reason::RateExceeded)) => Self::PushedBack(wait_in(headers)),
            Some(Some(reason)) if reason.is_for_want_of_room() => Self::PushedBack(None),
            Some(_) => Self::Failed,
        }
    }

    pub(crate) fn mishap(self) -> Option<Mishap> {
        match self {
            Self::Ok => None,
            Self::PushedBack(wait) => Some(Mishap::PushedBack(wait.unwrap_or_default())),
            Self::Failed => Some(Mishap::Failed),
            Self::TimedOut => Some(Mishap::TimedOut { is_signal: true, is_abandoned: true }),
        }
    }
}

/// The first of the headers that gives a wait above zero. One too long to count is as long as can be.
pub fn wait_in(headers: &HeaderMap) -> Option<Duration> {
    let text = |name| Some(headers.get(name)?.to_str().ok()?.trim());
    let number = |name, per_second: f64| {
        let digits = text(name).filter(|text| text.starts_with(|c: char| c.is_ascii_digit()))?;
        Some(Duration::try_from_secs_f64(digits.parse::<f64>().ok()? / per_second).unwrap_or(Duration::MAX))
    };
    let date = |name| {
        // Mail's and Go's date formats are often used by mistake.
        let date = text(name)?;
        let in_utc = [" UTC", " +0000", " -0000"].iter().find_map(|zone| date.strip_suffix(zone));
        httpdate::parse_http_date(&in_utc.map_or(date.into(), |time| format!("{time} GMT"))).ok()
    };
    // By the vendor's own clock, if it shows that.
    let until_date =
        date(RETRY_AFTER).and_then(|it| it.duration_since(date(DATE).unwrap_or_else(SystemTime::now)).ok());
    let waits =
        [number(RETRY_AFTER_MS, 1e3), number(GRPC_PUSHBACK_MS, 1e3), number(RETRY_AFTER, 1.0), until_date];
    waits.into_iter().flatten().find(|wait| !wait.is_zero())
}
