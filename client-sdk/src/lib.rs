//! Fleet-wide concurrency limits, with a hot path that stays local and lock-free.
//!
//! A [`Client`] holds leases from a fleetcap cluster. A [`Bulkhead`] admits calls on the permits that its lease
//! has, so however many pods there are, the calls in flight never add up to more than the limit.
//!
//! ```no_run
//! # async fn score(claim: u32) -> u32 { claim }
//! # async fn example(claim: u32) -> Result<(), Box<dyn std::error::Error>> {
//! let client = fleetcap_sdk::Client::new("127.0.0.1:7400")?;
//! let fraud = client.bulkhead("fraud-vendor");
//!
//! let score = fraud.run(|| score(claim)).await?;
//!
//! client.shutdown().await;
//! # Ok(())
//! # }
//! ```
//!
//! The client has a thread of its own for renewals and timers, so it works under any async runtime, and a
//! blocked runtime cannot cost it a lease. It logs through `tracing`.
#![warn(missing_docs)]

mod acquire;
#[doc(hidden)]
pub mod binding;
mod builder;
mod bulkhead;
mod call;
mod client;
mod connection;
mod errors;
mod exit;
mod handle;
pub mod layer;
mod limit;
mod link_thread;
mod metrics;
mod outcome;
mod permit;
mod sending;
mod slot;
pub mod testing;
mod thread_pool;
mod timers;

pub use builder::ClientBuilder;
pub use bulkhead::Bulkhead;
pub use client::Client;
pub use errors::{Abort, Cap, ConfigError, Reason, Refusal, RunError};
pub use outcome::Outcome;
pub use permit::Permit;
pub use thread_pool::ThreadPool;

#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
#[doc = include_str!("../../docs/sdk.md")]
#[doc = include_str!("../../docs/tower.md")]
#[doc = include_str!("../../docs/pushback.md")]
#[doc = include_str!("../../docs/contracts.md")]
struct ExamplesInTheManual;
