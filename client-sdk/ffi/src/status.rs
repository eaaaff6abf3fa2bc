//! How a function says what happened.

use std::{
    cell::RefCell,
    ffi::{CString, c_char},
    panic::{AssertUnwindSafe, catch_unwind},
};

/// It is negative for an error, which `fleetcap_last_error` then describes.
pub type Status = i32;

pub const FLEETCAP_OK: Status = 0;
/// The result is a task.
pub const FLEETCAP_PENDING: Status = 1;
/// The result is a refusal.
pub const FLEETCAP_REFUSED: Status = 2;
/// A handle has been freed, is of another kind, or was never given out.
pub const FLEETCAP_BAD_HANDLE: Status = -1;
pub const FLEETCAP_BAD_ARGUMENT: Status = -2;
/// The system lacks a resource, a task belongs to the parent of a fork, or the library has a bug.
pub const FLEETCAP_FAILED: Status = -3;

thread_local!(static LAST_ERROR: RefCell<CString> = RefCell::default());

/// Describes this thread's last error. The text lasts until its next.
#[unsafe(no_mangle)]
pub extern "C" fn fleetcap_last_error() -> *const c_char {
    LAST_ERROR.try_with(|text| text.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

pub(crate) struct Error(Status, String);

impl Error {
    #[cold]
    pub fn handle(wanted: &str) -> Self {
        Self(FLEETCAP_BAD_HANDLE, format!("the handle is not {wanted}, or it has been freed"))
    }

    #[cold]
    pub fn argument(problem: impl ToString) -> Self {
        Self(FLEETCAP_BAD_ARGUMENT, problem.to_string())
    }

    #[cold]
    pub fn failed(problem: impl ToString) -> Self {
        Self(FLEETCAP_FAILED, problem.to_string())
    }

    #[cold]
    fn report(self) -> Status {
        let text = CString::new(self.1.replace('\0', " ")).unwrap_or_default();
        // It fails only in a thread that is ending.
        let _ = LAST_ERROR.try_with(|last| last.replace(text));
        self.0
    }
}

/// The body of every function that can fail, so that no panic leaves the library.
#[inline]
pub(crate) fn guarded(body: impl FnOnce() -> Result<Status, Error>) -> Status {
    let panicked = |_| Err(Error::failed("fleetcap has a bug, and has described it on standard error"));
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(panicked).unwrap_or_else(Error::report)
}

#[cfg(test)]
#[test]
fn a_panic_becomes_an_error() {
    assert_eq!(guarded(|| panic!("on purpose")), FLEETCAP_FAILED);
    assert!(LAST_ERROR.with_borrow(|text| text.to_string_lossy().contains("a bug")));
}
