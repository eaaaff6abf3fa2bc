//! Notices a fork, with no system call. Internal to fleetcap.
//!
//! A child has a copy of its parent's memory, and only the thread that forked. Any lock in that copy may be held for
//! ever, so nothing here takes one.
#![doc(hidden)]

mod values;

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::*};

pub use values::{Global, PerProcess, Private};

/// It is higher in a child than in any of that child's ancestors.
static FORKS: AtomicU64 = AtomicU64::new(0);

/// Tells a process from its ancestors.
#[derive(Clone, Copy, Debug)]
pub struct Process(u64);

impl Process {
    pub fn current() -> Self {
        // Not a `Once`, which a fork could leave half run. A second handler only makes the count rise faster.
        static IS_COUNTING: AtomicBool = AtomicBool::new(false);
        if !IS_COUNTING.load(Acquire) {
            // SAFETY: the handler only adds to an atomic, which is allowed in the child of a process with threads.
            #[allow(unsafe_code)]
            let error = unsafe { libc::pthread_atfork(None, None, Some(count_fork)) };
            assert_eq!(error, 0, "it fails only for want of memory");
            IS_COUNTING.store(true, Release);
        }
        Self(FORKS.load(Relaxed))
    }

    #[inline]
    pub fn is_current(self) -> bool {
        self.0 == FORKS.load(Relaxed)
    }
}

extern "C" fn count_fork() {
    FORKS.fetch_add(1, Relaxed);
}

/// Runs `child` in a fork of this process, which then exits with the status that it gives. Returns the child's id.
///
/// It is for tests, which may use no `unsafe` of their own. `child` must take no lock that another thread may hold.
#[cfg(feature = "testing")]
#[allow(unsafe_code)]
pub fn fork(child: impl FnOnce() -> i32) -> std::io::Result<i32> {
    // SAFETY: the child runs only `child`, and leaves without unwinding or running exit handlers.
    match unsafe { libc::fork() } {
        -1 => Err(std::io::Error::last_os_error()),
        0 => {
            let status = std::panic::catch_unwind(std::panic::AssertUnwindSafe(child)).unwrap_or(101);
            // SAFETY: it has no preconditions.
            unsafe { libc::_exit(status) }
        }
        id => Ok(id),
    }
}
