//! What the C ABI and the Python package share. Internal to fleetcap.
//!
//! The *host* is the program in the other language. No thread of ours ever calls it: the host polls each [`Task`] itself,
//! and learns from a [`Queue`] when to do so again.

mod call;
mod http;
pub mod logs;
mod queue;
pub mod settings;
mod task;
mod usage;
mod words;

pub use call::{Ending, HostCall, Receipt};
pub use http::{Reply, ResponseReader};
pub use queue::Queue;
pub use task::{Inherited, Task};
pub use usage::Usage;
pub use words::{outcome_named, reason_named};

pub use crate::exit::{exit, shut_down};
