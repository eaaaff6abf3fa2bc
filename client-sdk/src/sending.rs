//! Lets a proxy say when it really sends a call, which can be well after the call got its permit.

use std::sync::Arc;

use fleetcap_agent::{
    clock::SystemClock,
    pool::{Pool, SpentPermit, TooLate},
};

/// Among the extensions of a request that has spent a rate's permit. Internal to fleetcap.
#[derive(Clone)]
pub struct SendNotice {
    pub(crate) pool: Arc<Pool>,
    pub(crate) permit: SpentPermit,
}

impl SendNotice {
    /// Call it just before each send. If it fails, the call must not be sent.
    pub fn give(&mut self) -> Result<(), TooLate> {
        self.pool.restart_cooling(&mut self.permit, &SystemClock)
    }
}
