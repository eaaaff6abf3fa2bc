//! Lets a host's HTTP code read responses and answer refusals as the tower layer does.

use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};

use super::{HostCall, settings::unknown};
use crate::{
    ConfigError, Outcome, RunError,
    builder::error,
    layer::{costs::settle_from, replies},
    outcome::PUSHBACK_STATUSES,
};

/// Reads a call's outcome and its real cost from the head of its response.
pub struct ResponseReader {
    pushback_statuses: Vec<StatusCode>,
    settle_header: Option<HeaderName>,
}

impl ResponseReader {
    pub fn new<'a>(settings: impl IntoIterator<Item = (&'a str, &'a str)>) -> Result<Self, ConfigError> {
        let mut reader = Self { pushback_statuses: PUSHBACK_STATUSES.into(), settle_header: None };
        for (name, value) in settings {
            let problem = |wanted| error(name, format!("{value:?} is not allowed; use {wanted}"));
            match name {
                "pushback_statuses" => {
                    let codes = value.split(',').map(str::trim).filter(|code| !code.is_empty());
                    let statuses: Result<_, _> = codes.map(str::parse).collect();
                    reader.pushback_statuses =
                        statuses.map_err(|_| problem("HTTP statuses, such as 429,503"))?;
                }
                "settle_header" => {
                    reader.settle_header = Some(value.parse().map_err(|_| problem("a header's name"))?)
                }
                _ => return Err(unknown(name, "reader")),
            }
        }
        Ok(reader)
    }

    /// It skips headers that are malformed, and takes a malformed status for a failure.
    pub fn read<'a>(
        &self,
        call: &HostCall,
        status: u16,
        headers: impl Iterator<Item = (&'a [u8], &'a [u8])>,
    ) {
        let mut map = HeaderMap::new();
        for (name, value) in headers {
            if let (Ok(name), Ok(value)) = (HeaderName::from_bytes(name), HeaderValue::from_bytes(value)) {
                // It fails only after thousands of headers.
                let _ = map.try_append(name, value);
            }
        }
        call.note_answer();
        let of_head = |status| Outcome::of_head(status, &map, &self.pushback_statuses);
        match StatusCode::from_u16(status).map_or(Outcome::Failed, of_head) {
            // The body can still fail.
            Outcome::Ok => {}
            outcome => call.permit().record(outcome),
        }
        settle_from(&map, self.settle_header.as_ref(), call.permit());
    }
}

/// The HTTP response for a refusal or an abort.
pub struct Reply {
    pub status: u16,
    pub headers: Vec<(String, String)>,
    pub body: String,
}

impl Reply {
    pub fn to(error: RunError) -> Self {
        let response = replies::for_error(error, false, StatusCode::TOO_MANY_REQUESTS);
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let headers =
            response.headers().iter().map(|(name, value)| (name.to_string(), text(value.as_bytes())));
        Self { status: response.status().as_u16(), headers: headers.collect(), body: text(response.body()) }
    }
}
