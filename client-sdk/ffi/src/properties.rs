//! Reads objects' properties by name, so that a new one changes no function.

use std::ffi::c_char;

use fleetcap_sdk::{
    Cap,
    binding::{Reply, Usage},
};

use crate::{
    arguments::{self, output, text},
    objects::{Handle, Object},
    status::{Error, FLEETCAP_OK, Status, guarded},
};

/// Copies as much of a property as fits, with a NUL. `length` gets its whole length, without that.
///
/// A client has `metrics`, in Prometheus's format. A log line has `level` and `message`. A refusal has `message`,
/// `reason`, `limit` and `cap`, which may be empty. For an HTTP answer, it also has `http_body`, and `http_headers` as
/// lines of `name: value`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fleetcap_get_text(
    handle: Handle,
    name: *const c_char,
    buffer: *mut c_char,
    capacity: usize,
    length: *mut usize,
) -> Status {
    guarded(|| {
        // SAFETY: the caller's.
        let (length, name, buffer) = unsafe {
            (
                output("length", length)?,
                text("name", name)?,
                arguments::buffer("buffer", buffer.cast(), capacity)?,
            )
        };
        let value = text_of(&*Object::of(handle, "one of fleetcap's")?, name)?;
        if let Some(room) = capacity.checked_sub(1) {
            let part = &value.as_bytes()[..value.floor_char_boundary(room)];
            buffer[..part.len()].write_copy_of_slice(part);
            buffer[part.len()].write(0);
        }
        *length = value.len();
        Ok(FLEETCAP_OK)
    })
}

/// Reads a property. One whose name starts with `is_` is 0 or 1.
///
/// A client has `is_started` and `is_ready`. A permit has `is_lost`. A bulkhead has `idle_permits`, `running_calls` and
/// `waiting_calls`, for its class and key. A refusal has `http_status`, and `retry_after` in seconds, or -1. A queue has
/// `file`, a descriptor that is readable while there are tokens. Only poll it, and ask for it again after a fork.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fleetcap_get_number(
    handle: Handle,
    name: *const c_char,
    number: *mut f64,
) -> Status {
    guarded(|| {
        // SAFETY: the caller's.
        let (out, name) = unsafe { (output("number", number)?, text("name", name)?) };
        *out = number_of(&*Object::of(handle, "one of fleetcap's")?, name)?;
        Ok(FLEETCAP_OK)
    })
}

fn text_of(object: &Object, name: &str) -> Result<String, Error> {
    Ok(match (object, name) {
        (Object::Client(client), "metrics") => client.metrics(),
        (Object::LogLine(line), "level") => line.level.into(),
        (Object::LogLine(line), "message") => line.text.clone(),
        (Object::Refusal(refusal), "message") => refusal.to_string(),
        (Object::Refusal(refusal), "reason") => refusal.reason().as_str().into(),
        (Object::Refusal(refusal), "limit") => refusal.limit().into(),
        (Object::Refusal(refusal), "cap") => refusal.cap().map_or("", Cap::as_str).into(),
        (Object::Refusal(refusal), "http_body") => Reply::to(refusal.clone().into()).body,
        (Object::Refusal(refusal), "http_headers") => {
            let headers = Reply::to(refusal.clone().into()).headers;
            headers.iter().map(|(name, value)| format!("{name}: {value}\n")).collect()
        }
        _ => return Err(Error::argument(format!("the handle has no text called {name:?}"))),
    })
}

fn number_of(object: &Object, name: &str) -> Result<f64, Error> {
    Ok(match (object, name) {
        (Object::Client(client), "is_started") => client.is_started().into(),
        (Object::Client(client), "is_ready") => client.is_ready().into(),
        (Object::Permit(call), "is_lost") => call.permit().is_lost().into(),
        (Object::Bulkhead(bulkhead), "idle_permits") => Usage::of(bulkhead).idle_permits.into(),
        (Object::Bulkhead(bulkhead), "running_calls") => Usage::of(bulkhead).running_calls.into(),
        (Object::Bulkhead(bulkhead), "waiting_calls") => Usage::of(bulkhead).waiting_calls.into(),
        (Object::Refusal(refusal), "http_status") => Reply::to(refusal.clone().into()).status.into(),
        (Object::Refusal(refusal), "retry_after") => {
            refusal.retry_after().map_or(-1.0, |wait| wait.as_secs_f64())
        }
        (Object::Queue(queue), "file") => queue.file().map_err(Error::failed)?.into(),
        _ => return Err(Error::argument(format!("the handle has no number called {name:?}"))),
    })
}
