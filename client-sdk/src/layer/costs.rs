//! Reads a call's cost from a header.

use fleetcap_agent::pool::Refusal;
use http::{HeaderMap, HeaderName};

use crate::{Bulkhead, Permit};

/// The header is repeated, or holds no whole number.
pub struct InvalidCost;

/// `None` if the header is missing or empty. A number too large to count is as large as can be.
pub fn cost_in(headers: &HeaderMap, name: &HeaderName) -> Result<Option<u32>, InvalidCost> {
    let mut values = headers.get_all(name).into_iter();
    let text = match (values.next(), values.next()) {
        (None, _) => "",
        (Some(only), None) => only.to_str().or(Err(InvalidCost))?.trim(),
        _ => return Err(InvalidCost),
    };
    // Scripts often compute an estimate as a float.
    let digits = text.strip_suffix(".0").filter(|digits| !digits.is_empty()).unwrap_or(text);
    match digits {
        "" => Ok(None),
        _ if digits.bytes().all(|byte| byte.is_ascii_digit()) => Ok(Some(digits.parse().unwrap_or(u32::MAX))),
        _ => Err(InvalidCost),
    }
}

pub fn with_cost_from(headers: &HeaderMap, name: &HeaderName, bulkhead: Bulkhead) -> Bulkhead {
    match cost_in(headers, name) {
        Ok(cost) => cost.into_iter().fold(bulkhead, Bulkhead::with_cost),
        Err(InvalidCost) => bulkhead.invalid(Refusal::InvalidCost),
    }
}

/// The estimate stands unless the header has a cost.
pub fn settle_from(headers: &HeaderMap, name: Option<&HeaderName>, permit: &Permit) {
    if let Some(Ok(Some(actual))) = name.map(|name| cost_in(headers, name)) {
        permit.settle(actual);
    }
}
