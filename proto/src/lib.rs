//! Wire messages, checked names and ids. Internal to fleetcap: the Rust API on offer is `fleetcap-sdk`.
#![doc(hidden)]

pub mod bounds;
mod codec;
pub mod holds;
mod ids;
mod names;
mod resolver;
mod time;

pub use ids::{Account, AgentId, LeaseId, SlotId};
pub use names::{Address, BadName, LimitName, SlotName};
pub use resolver::Resolver;
pub use time::Moment;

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
                _ => 1,
            };
            std::time::Duration::from_secs(1) / crate::bounds::MAX_REQUESTS_PER_SECOND
                * requests.max(1) as u32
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

    pub use command::Change;
}
