//! The C ABI, called as C would call it, on a client that needs no cluster.
#![expect(
    clippy::undocumented_unsafe_blocks,
    reason = "each pointer is to a local value, or null on purpose"
)]

use std::{
    ffi::{CStr, c_char},
    ptr::{null, null_mut},
    time::{Duration, Instant},
};

use fleetcap_ffi::*;

type Settings<'a> = &'a [(&'a CStr, &'a CStr)];

fn pairs(settings: Settings) -> Vec<Pair> {
    settings.iter().map(|(name, value)| Pair { name: name.as_ptr(), value: value.as_ptr() }).collect()
}

fn result_of(call: impl FnOnce(*mut Handle) -> Status) -> (Status, Handle) {
    let mut handle = Handle::MAX;
    (call(&mut handle), handle)
}

fn new_client(settings: Settings) -> (Status, Handle) {
    result_of(|out| unsafe { fleetcap_client_new(pairs(settings).as_ptr(), settings.len(), out) })
}

fn new_bulkhead(client: Handle, settings: Settings) -> (Status, Handle) {
    let (limit, pairs) = (c"db".as_ptr(), pairs(settings));
    result_of(|out| unsafe { fleetcap_bulkhead_new(client, limit, pairs.as_ptr(), pairs.len(), out) })
}

/// A client with a cap of 1, and a bulkhead that queues.
fn rig() -> (Handle, Handle) {
    let client = new_client(&[(c"local", c"true"), (c"local_cap.db", c"1"), (c"cancel_linger", c"0")]).1;
    (client, new_bulkhead(client, &[(c"max_wait", c"inf")]).1)
}

fn acquire(bulkhead: Handle, queue: Handle, token: u64) -> (Status, Handle) {
    result_of(|out| unsafe { fleetcap_acquire(bulkhead, null(), 0, queue, token, out) })
}

fn poll(task: Handle) -> (Status, Handle) {
    result_of(|out| unsafe { fleetcap_task_poll(task, out) })
}

fn release(permit: Handle) -> Status {
    unsafe { fleetcap_release(permit, FLEETCAP_COMPLETED, null_mut()) }
}

fn take_tokens(queue: Handle) -> Vec<u64> {
    let (mut tokens, mut count) = ([0; 8], 0);
    assert_eq!(unsafe { fleetcap_queue_take(queue, 0, tokens.as_mut_ptr(), 8, &mut count) }, FLEETCAP_OK);
    tokens[..count].into()
}

fn number(handle: Handle, name: &CStr) -> f64 {
    let mut number = 0.0;
    assert_eq!(unsafe { fleetcap_get_number(handle, name.as_ptr(), &mut number) }, FLEETCAP_OK);
    number
}

fn text(handle: Handle, name: &CStr, capacity: usize) -> (String, usize) {
    let (mut buffer, mut length) = (vec![1 as c_char; capacity], 0);
    let status =
        unsafe { fleetcap_get_text(handle, name.as_ptr(), buffer.as_mut_ptr(), capacity, &mut length) };
    assert_eq!(status, FLEETCAP_OK);
    (unsafe { CStr::from_ptr(buffer.as_ptr()) }.to_str().unwrap().into(), length)
}

fn last_error() -> String {
    unsafe { CStr::from_ptr(fleetcap_last_error()) }.to_str().unwrap().into()
}

fn is_readable(queue: Handle) -> bool {
    let mut file = libc::pollfd { fd: number(queue, c"file") as i32, events: libc::POLLIN, revents: 0 };
    unsafe { libc::poll(&mut file, 1, 0) == 1 }
}

#[test]
fn a_stale_forged_or_mistaken_handle_is_an_error_and_changes_nothing() {
    let (client, bulkhead) = rig();
    let stale = acquire(bulkhead, 0, 0).1;
    assert_eq!(release(stale), FLEETCAP_OK);
    let held = acquire(bulkhead, 0, 0).1;
    for wrong in [stale, 0, 1, Handle::MAX, held + (1 << 32), held ^ (1 << 63), client, bulkhead] {
        assert_eq!([release(wrong), fleetcap_settle(wrong, 1), poll(wrong).0], [FLEETCAP_BAD_HANDLE; 3]);
    }
    assert_eq!(last_error(), "the handle is not a task, or it has been freed");
    assert_eq!([fleetcap_free(stale), acquire(held, 0, 0).0], [FLEETCAP_BAD_HANDLE; 2]);
    assert_eq!(number(bulkhead, c"running_calls"), 1.0);
    assert_eq!([release(held), release(held)], [FLEETCAP_OK, FLEETCAP_BAD_HANDLE]);
    assert_eq!([c"running_calls", c"idle_permits"].map(|name| number(bulkhead, name)), [0.0, 1.0]);
}

#[test]
fn of_threads_that_race_to_release_a_permit_one_succeeds() {
    let (_, bulkhead) = rig();
    for _ in 0..300 {
        let permit = acquire(bulkhead, 0, 0).1;
        let threads = [(); 3].map(|()| std::thread::spawn(move || release(permit)));
        let mut statuses = threads.map(|thread| thread.join().unwrap());
        statuses.sort();
        assert_eq!(statuses, [FLEETCAP_BAD_HANDLE, FLEETCAP_BAD_HANDLE, FLEETCAP_OK]);
    }
    assert_eq!(number(bulkhead, c"idle_permits"), 1.0);
}

#[test]
fn a_bad_argument_is_named() {
    let (client, bulkhead) = rig();
    let refused = |(status, handle), cause: &str| {
        assert_eq!((status, handle), (FLEETCAP_BAD_ARGUMENT, 0));
        assert!(last_error().contains(cause), "{}", last_error());
    };
    refused(new_client(&[(c"sevrers", c"a:1")]), "\"sevrers\": a client has no such setting");
    refused(new_client(&[(c"servers", c"nowhere")]), "use HOST:PORT");
    refused(new_client(&[(c"name", c"\xff")]), "the setting \"name\" is not UTF-8");
    refused(new_client(&[(c"tls_cert", c"pod.pem")]), "give both it and tls_key");
    for wait in [c"-1", c"nan", c"2s", c""] {
        refused(new_bulkhead(client, &[(c"max_wait", wait)]), "use a number of seconds");
    }
    refused(new_bulkhead(client, &[(c"cost", c"1.5")]), "use a whole number");
    refused(result_of(|out| unsafe { fleetcap_client_new(null(), 1, out) }), "settings is NULL");
    refused(
        result_of(|out| unsafe { fleetcap_bulkhead_new(client, null(), null(), 0, out) }),
        "limit is NULL",
    );
    refused((unsafe { fleetcap_try_acquire(bulkhead, null(), 0, null_mut()) }, 0), "result is NULL");
    let permit = acquire(bulkhead, 0, 0).1;
    refused((unsafe { fleetcap_release(permit, 6, null_mut()) }, 0), "6 is not an ending");
    refused((unsafe { fleetcap_record(permit, c"fine".as_ptr(), 0.0) }, 0), "use one of ok, pushed_back");
    assert_eq!(release(permit), FLEETCAP_OK);
}

#[test]
fn a_task_is_announced_on_its_queue_and_one_that_is_freed_passes_its_permit_on() {
    let ((_, bulkhead), queue) = (rig(), result_of(|out| unsafe { fleetcap_queue_new(out) }).1);
    let (status, held) = acquire(bulkhead, queue, 1);
    let [first, second] = [2, 3].map(|token| acquire(bulkhead, queue, token));
    assert_eq!([status, first.0, second.0], [FLEETCAP_OK, FLEETCAP_PENDING, FLEETCAP_PENDING]);
    assert!(!is_readable(queue) && poll(first.1) == (FLEETCAP_PENDING, 0));

    release(held);
    assert!(is_readable(queue) && take_tokens(queue) == [2] && !is_readable(queue));
    fleetcap_free(first.1);
    assert_eq!(take_tokens(queue), [3]);
    let (status, permit) = poll(second.1);
    assert_eq!((status, poll(second.1).0), (FLEETCAP_OK, FLEETCAP_BAD_HANDLE));

    assert_eq!([fleetcap_free(second.1), fleetcap_free(permit)], [FLEETCAP_OK; 2]);
    let began = Instant::now();
    while number(bulkhead, c"idle_permits") != 1.0 {
        assert!(began.elapsed() < Duration::from_secs(60), "the freed permit never came back");
        std::thread::yield_now();
    }
}

#[test]
fn a_refusal_is_described_in_as_much_room_as_it_is_given() {
    let (_, bulkhead) = rig();
    let _held = acquire(bulkhead, 0, 0);
    let (status, refusal) =
        result_of(|out| unsafe { fleetcap_try_acquire(bulkhead, c"tenant".as_ptr(), 5, out) });
    assert_eq!(status, FLEETCAP_REFUSED);
    let parts = [1, 4, 5].map(|capacity| text(refusal, c"reason", capacity));
    assert_eq!(parts, ["", "ful", "full"].map(|part| (part.into(), 4)));
    assert!(text(refusal, c"http_headers", 999).0.contains("fleetcap-rejected: full\n"));
    assert_eq!([c"http_status", c"retry_after"].map(|name| number(refusal, name)), [429.0, -1.0]);
}

#[test]
fn each_ending_is_counted_under_its_own_name() {
    let endings = [
        (FLEETCAP_COMPLETED, "completed", "ok"),
        (FLEETCAP_BROKEN, "completed", "failed"),
        (FLEETCAP_CANCELLED, "cancelled", "timed_out"),
        (FLEETCAP_TIMED_OUT, "timed_out", "timed_out"),
        (FLEETCAP_PAST_DEADLINE, "timed_out", "timed_out"),
        (FLEETCAP_LEASE_LOST, "lease_lost", "failed"),
    ];
    for (ending, call, outcome) in endings {
        let (client, bulkhead) = rig();
        assert_eq!(unsafe { fleetcap_release(acquire(bulkhead, 0, 0).1, ending, null_mut()) }, FLEETCAP_OK);
        let metrics = text(client, c"metrics", 99_999).0;
        for (name, word) in [("calls", call), ("outcomes", outcome)] {
            let series = format!("fleetcap_{name}_total{{limit=\"db\",outcome=\"{word}\"}} 1\n");
            assert!(metrics.contains(&series), "{ending}: {metrics}");
        }
    }
}
