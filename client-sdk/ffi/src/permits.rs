//! Taking a permit, reporting on its call, and giving it back.

use std::{borrow::Cow, ffi::c_char};

use fleetcap_sdk::{
    Bulkhead,
    binding::{Ending, HostCall, ResponseReader, outcome_named, settings::duration},
};

use crate::{
    arguments::{self, Pair, byte_pairs, output, text},
    objects::{Handle, Object, borrow},
    status::{Error, FLEETCAP_OK, Status, guarded},
    waits::{self, Answer},
};

/// The call is over, and its permit is free at once. After any other ending the permit lingers for `cancel_linger`.
pub const FLEETCAP_COMPLETED: u32 = 0;
/// The call went wrong, as when its connection breaks.
pub const FLEETCAP_BROKEN: u32 = 1;
/// The caller gave up.
pub const FLEETCAP_CANCELLED: u32 = 2;
/// The vendor used up its usual time, which can lower the soft target.
pub const FLEETCAP_TIMED_OUT: u32 = 3;
/// The caller's own deadline passed.
pub const FLEETCAP_PAST_DEADLINE: u32 = 4;
/// The call was stopped because its permit was lost.
pub const FLEETCAP_LEASE_LOST: u32 = 5;

/// Takes a local permit, or else borrows one, or else waits in the bulkhead's queue if it has one.
///
/// `key` may be NULL, and `cost` 0, for the bulkhead's own. If `queue` is 0, it blocks, and the result is a permit or a
/// refusal. Otherwise it never blocks, and the result may also be a task, with `token` for that queue.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fleetcap_acquire(
    bulkhead: Handle,
    key: *const c_char,
    cost: u32,
    queue: Handle,
    token: u64,
    result: *mut Handle,
) -> Status {
    guarded(|| {
        // SAFETY: the caller's.
        let out = unsafe { output("result", result) }?;
        borrow!(bulkhead: Bulkhead);
        // SAFETY: the caller's.
        let bulkhead = unsafe { for_call(bulkhead, key, cost) }?;
        if let Some(call) = HostCall::on_idle_permit(&bulkhead) {
            return Answer::Admitted(call).deliver(out);
        }
        let begin = HostCall::begin(bulkhead.into_owned());
        waits::start(queue, token, out, async { Answer::of(begin.await) })
    })
}

/// Takes a permit that this pod already has. It never waits, but a miss asks for one, so that a later try may succeed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fleetcap_try_acquire(
    bulkhead: Handle,
    key: *const c_char,
    cost: u32,
    result: *mut Handle,
) -> Status {
    guarded(|| {
        // SAFETY: the caller's.
        let out = unsafe { output("result", result) }?;
        borrow!(bulkhead: Bulkhead);
        // SAFETY: the caller's.
        let bulkhead = unsafe { for_call(bulkhead, key, cost) }?;
        Answer::of(HostCall::try_begin(&bulkhead)).deliver(out)
    })
}

#[inline]
unsafe fn for_call(bulkhead: &Bulkhead, key: *const c_char, cost: u32) -> Result<Cow<'_, Bulkhead>, Error> {
    let mut bulkhead = Cow::Borrowed(bulkhead);
    if !key.is_null() {
        // SAFETY: the caller's.
        bulkhead = Cow::Owned(bulkhead.into_owned().with_key(unsafe { text("key", key) }?));
    }
    Ok(if cost == 0 { bulkhead } else { Cow::Owned(bulkhead.into_owned().with_cost(cost)) })
}

/// Ends the permit's call, and frees the handle.
///
/// `receipt` may be NULL. If it is not, and the call has an unsettled cost on a rate, it gets a handle to settle that with.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fleetcap_release(permit: Handle, ending: u32, receipt: *mut Handle) -> Status {
    guarded(|| {
        // SAFETY: the caller's.
        let out = (!receipt.is_null()).then(|| unsafe { output("receipt", receipt) }).transpose()?;
        let ending =
            Ending::numbered(ending).ok_or_else(|| Error::argument(format!("{ending} is not an ending")))?;
        let object = Object::of(permit, "a permit")?;
        match &*object {
            Object::Permit(call) if object.remove() => {
                call.set_ending(ending);
                if let Some((out, receipt)) = out.and_then(|out| Some((out, call.take_receipt()?))) {
                    *out = Object::Receipt(receipt).into_handle()?;
                }
                Ok(FLEETCAP_OK)
            }
            _ => Err(Error::handle("a permit")),
        }
    })
}

/// Waits until the permit is lost, as `fleetcap_acquire` waits for one. The call must then stop: the cap rests on that.
///
/// Releasing the permit does not end the wait, so give a queue, and free the task.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fleetcap_wait_for_loss(
    permit: Handle,
    queue: Handle,
    token: u64,
    result: *mut Handle,
) -> Status {
    guarded(|| {
        // SAFETY: the caller's.
        let out = unsafe { output("result", result) }?;
        if queue == 0 {
            return Err(Error::handle("a queue"));
        }
        borrow!(permit: Permit);
        let lost = permit.lost();
        waits::start(queue, token, out, async {
            lost.await;
            Answer::Done
        })
    })
}

/// Says what a call really cost, by its permit or its receipt. Only the first settlement counts.
#[unsafe(no_mangle)]
pub extern "C" fn fleetcap_settle(permit_or_receipt: Handle, actual: u32) -> Status {
    guarded(|| {
        let wanted = "a permit or a receipt";
        match &*Object::of(permit_or_receipt, wanted)? {
            Object::Permit(call) => call.permit().settle(actual),
            Object::Receipt(receipt) => receipt.settle(actual),
            _ => return Err(Error::handle(wanted)),
        }
        Ok(FLEETCAP_OK)
    })
}

/// Says what the vendor made of the call: `ok`, `pushed_back`, `failed` or `timed_out`. Only the first outcome counts.
///
/// `retry_after` is the seconds that a vendor which pushed back asked for, and otherwise 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fleetcap_record(permit: Handle, outcome: *const c_char, retry_after: f64) -> Status {
    guarded(|| {
        // SAFETY: the caller's.
        let word = unsafe { text("outcome", outcome) }?;
        let wait = duration(retry_after).filter(|wait| !wait.is_zero());
        borrow!(permit: Permit);
        permit.permit().record(outcome_named(word, wait).map_err(Error::argument)?);
        Ok(FLEETCAP_OK)
    })
}

/// Makes a reader of HTTP responses. Its settings are `pushback_statuses`, by default `429,503`, and `settle_header`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fleetcap_reader_new(
    settings: *const Pair,
    count: usize,
    reader: *mut Handle,
) -> Status {
    guarded(|| {
        // SAFETY: the caller's.
        let (out, settings) = unsafe { (output("reader", reader)?, arguments::settings(settings, count)?) };
        *out = Object::Reader(ResponseReader::new(settings).map_err(Error::argument)?).into_handle()?;
        Ok(FLEETCAP_OK)
    })
}

/// Records a call's outcome, and settles its cost, from the head of its response. Headers need not be UTF-8.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fleetcap_read_response(
    reader: Handle,
    permit: Handle,
    status: u16,
    headers: *const Pair,
    count: usize,
) -> Status {
    guarded(|| {
        // SAFETY: the caller's.
        let headers = unsafe { byte_pairs("headers", headers, count) }?;
        borrow!(reader: Reader);
        borrow!(permit: Permit);
        reader.read(permit, status, headers.into_iter());
        Ok(FLEETCAP_OK)
    })
}
