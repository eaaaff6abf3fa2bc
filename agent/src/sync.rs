//! The pool's atomics and lock. The loom models compile the pool again, with loom's in their place.

pub use std::sync::{
    MutexGuard,
    atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64},
};

pub use crate::lock::Mutex;
