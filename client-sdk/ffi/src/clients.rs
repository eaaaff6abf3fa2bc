//! Clients, bulkheads, and what belongs to the whole process.

use std::{
    ffi::c_char,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use fleetcap_sdk::binding::{self, logs};

use crate::{
    arguments::{self, Pair, output, text},
    objects::{Handle, Object, borrow},
    status::{Error, FLEETCAP_OK, Status, guarded},
    waits::{self, Answer},
};

/// Starts a client, which connects in the background. Times are in seconds, such as `0.25`.
///
/// Its settings are `servers`, `name`, `token`, `token_file`, `tls_ca`, `tls_cert`, `tls_key`, `cancel_linger`,
/// `long_hold`, `local_cap.LIMIT`, `outage_cap.LIMIT` and, from version 2, `tls_server_name`. With `local` set to `true`,
/// it has no control plane.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fleetcap_client_new(
    settings: *const Pair,
    count: usize,
    client: *mut Handle,
) -> Status {
    guarded(|| {
        // SAFETY: the caller's.
        let (out, settings) = unsafe { (output("client", client)?, arguments::settings(settings, count)?) };
        register_exit()?;
        *out = Object::Client(binding::settings::client(settings).map_err(Error::argument)?).into_handle()?;
        Ok(FLEETCAP_OK)
    })
}

/// Stops admitting calls, waits for every permit to be released, and hands them back. It waits as `fleetcap_acquire` does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fleetcap_client_shutdown(
    client: Handle,
    queue: Handle,
    token: u64,
    result: *mut Handle,
) -> Status {
    guarded(|| {
        // SAFETY: the caller's.
        let out = unsafe { output("result", result) }?;
        borrow!(client: Client);
        let client = client.clone();
        waits::start(queue, token, out, async move {
            binding::shut_down(client).await;
            Answer::Done
        })
    })
}

/// Makes a handle on a limit. All of a client's bulkheads on one limit share its permits.
///
/// Its settings are `class`, `key`, `cost`, `queue_limit`, `max_wait`, `borrow_wait` and `min_time_left`. `time_left`
/// gives all its calls one deadline, so many seconds from now.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fleetcap_bulkhead_new(
    client: Handle,
    limit: *const c_char,
    settings: *const Pair,
    count: usize,
    bulkhead: *mut Handle,
) -> Status {
    guarded(|| {
        // SAFETY: the caller's.
        let (out, limit, settings) = unsafe {
            (output("bulkhead", bulkhead)?, text("limit", limit)?, arguments::settings(settings, count)?)
        };
        borrow!(client: Client);
        let bulkhead =
            binding::settings::bulkhead(client.bulkhead(limit), settings).map_err(Error::argument)?;
        *out = Object::Bulkhead(bulkhead).into_handle()?;
        Ok(FLEETCAP_OK)
    })
}

/// Waits up to 30 s for a valid lease, as `fleetcap_acquire` does for a permit. Calling it is optional.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fleetcap_wait_for_lease(
    bulkhead: Handle,
    queue: Handle,
    token: u64,
    result: *mut Handle,
) -> Status {
    guarded(|| {
        // SAFETY: the caller's.
        let out = unsafe { output("result", result) }?;
        borrow!(bulkhead: Bulkhead);
        let bulkhead = bulkhead.clone();
        let wait =
            async move { bulkhead.wait_for_lease().await.map_or_else(Answer::Refused, |()| Answer::Done) };
        waits::start(queue, token, out, wait)
    })
}

/// Keeps the process's last 1,000 unread log lines, and puts `token` on `queue` whenever there begin to be some. It can be
/// called once.
#[unsafe(no_mangle)]
pub extern "C" fn fleetcap_logs_start(queue: Handle, token: u64) -> Status {
    guarded(|| {
        borrow!(queue: Queue);
        let is_first = logs::start(queue.clone(), token);
        is_first.then_some(FLEETCAP_OK).ok_or_else(|| Error::failed("logs have been started already"))
    })
}

/// Takes the oldest unread log line. The result is 0 if there is none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fleetcap_logs_next(line: *mut Handle) -> Status {
    guarded(|| {
        // SAFETY: the caller's.
        let out = unsafe { output("line", line) }?;
        *out = logs::next().map_or(Ok(0), |line| Object::LogLine(line).into_handle())?;
        Ok(FLEETCAP_OK)
    })
}

/// Stops every client for good, and waits up to 2 s for their permits to be released and handed back. Those that are still
/// held then are left to expire. `exit` calls it, so a program needs to only if it ends in another way, such as `_exit`.
#[unsafe(no_mangle)]
pub extern "C" fn fleetcap_exit() {
    guarded(|| {
        binding::exit();
        Ok(FLEETCAP_OK)
    });
}

/// Not a `Once`, which a fork could leave half run. A second handler would find nothing to do.
fn register_exit() -> Result<(), Error> {
    static IS_REGISTERED: AtomicBool = AtomicBool::new(false);
    // SAFETY: the handler never unwinds.
    if !IS_REGISTERED.load(Relaxed) && unsafe { libc::atexit(fleetcap_exit) } != 0 {
        return Err(Error::failed("cannot register an exit handler"));
    }
    IS_REGISTERED.store(true, Relaxed);
    Ok(())
}
