//! Wire messages, checked names and ids. Internal to fleetcap: the Rust API on offer is `fleetcap-sdk`.
#![doc(hidden)]

pub mod bounds;
pub mod call_lengths;
mod capabilities;
mod codec;
pub mod figures;
mod ids;
mod names;
mod pace;
mod rate;
mod time;
pub mod timing;
pub mod version;
mod wants;
pub mod words;

pub use capabilities::Capabilities;
pub use ids::{AgentId, LeaseId, SlotId, SlotRef};
pub use names::{BadName, LimitName, SlotName};
pub use pace::Pace;
pub use rate::{BadRate, Rate, Window};
pub use time::{Moment, whole_millis};
pub use version::Version;
pub use wants::{Dialect, Wants};

/// The public API.
pub mod v1 {
    tonic::include_proto!("fleetcap.v1");

    /// The encoded descriptors of this package, for reflection and JSON.
    pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/public.bin"));

    pub use hold_request::Message as ToLeader;
    pub use hold_response::Message as ToAgent;

    impl ToLeader {
        /// False for upkeep, which is sent whether or not calls are made.
        pub fn moves_permits(&self) -> bool {
            matches!(self, Self::Borrow(_) | Self::Return(_) | Self::CloseSlot(_))
        }

        /// How much of its agent's allowance it uses up.
        pub fn cost(&self) -> std::time::Duration {
            let requests = match self {
                Self::Attach(attach) => attach.holdings.len(),
                Self::Renew(renew) => renew.leases.len(),
                Self::Pushback(pushback) => pushback.pauses.len(),
                Self::Close(close) => close.spent.len() / 16,
                _ => 1,
            };
            std::time::Duration::from_secs(1) / crate::bounds::MAX_REQUESTS_PER_SECOND
                * requests.max(1) as u32
        }
    }

    impl Limit {
        /// How many permits it has: its `max_concurrent`, or the calls of the rate that is in force.
        pub fn cap(&self) -> u32 {
            self.rate_in_force.parse::<crate::Rate>().map_or(self.max_concurrent(), |rate| rate.calls)
        }

        /// Such as `50`, or `120/1m`.
        pub fn cap_or_rate(&self) -> String {
            self.max_rate.clone().unwrap_or_else(|| self.max_concurrent().to_string())
        }

        /// The request that would make this limit, once any temporary change has ended.
        pub fn into_settings(self) -> SetLimitRequest {
            self.reverts_to.unwrap_or(SetLimitRequest {
                name: self.name,
                max_concurrent: self.max_concurrent,
                max_rate: self.max_rate,
                rate_margin: self.rate_margin,
                lease_ttl: self.lease_ttl,
                grace: self.grace,
                on_outage: Some(self.on_outage),
                mode: Some(self.mode),
                classes: self.classes,
                per_key_max: self.per_key_max,
                key_overrides: self.key_overrides,
                // An older node leaves these empty.
                fairness: Some(self.fairness).filter(|word| !word.is_empty()),
                on_pushback: Some(self.on_pushback).filter(|word| !word.is_empty()),
                pushback_scope: Some(self.pushback_scope).filter(|word| !word.is_empty()),
                max_pause: self.max_pause,
                min_concurrent: self.min_concurrent,
                counts: Some(self.counts).filter(|word| !word.is_empty()),
                also: self.also,
                clear: Vec::new(),
                if_version: None,
                revert_after: None,
            })
        }
    }

    impl LeaseTerms {
        /// `None` unless the limit is a rate.
        pub fn window(&self) -> Option<crate::Window> {
            let [length, margin] = [self.window_ms, self.margin_ms]
                .map(|millis| std::time::Duration::from_millis(millis.into()));
            (self.window_ms > 0).then_some(crate::Window { length, margin })
        }
    }

    impl Calls {
        pub fn add(&mut self, more: &Self) {
            let sums = [
                (&mut self.admitted, more.admitted),
                (&mut self.refused, more.refused),
                (&mut self.would_refuse, more.would_refuse),
                (&mut self.ok, more.ok),
                (&mut self.pushed_back, more.pushed_back),
                (&mut self.failed, more.failed),
                (&mut self.timed_out, more.timed_out),
                (&mut self.abandoned, more.abandoned),
                (&mut self.unanswered, more.unanswered),
                (&mut self.signals, more.signals),
            ];
            sums.into_iter().for_each(|(sum, more)| *sum = sum.saturating_add(more));
            let long_sums = [
                (&mut self.waited_us, more.waited_us),
                (&mut self.admitted_cost, more.admitted_cost),
                (&mut self.refused_cost, more.refused_cost),
            ];
            long_sums.into_iter().for_each(|(sum, more)| *sum = sum.saturating_add(more));
        }
    }

    impl ToAgent {
        /// False for upkeep, which is sent whether or not calls are made.
        pub fn moves_permits(&self) -> bool {
            matches!(self, Self::Grant(_) | Self::Recall(_) | Self::Saturated(_) | Self::Advice(_))
        }
    }
}

/// What nodes store, and say to each other.
pub mod internal {
    tonic::include_proto!("fleetcap.internal.v1");
}
