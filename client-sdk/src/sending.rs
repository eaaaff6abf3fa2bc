//! Lets a proxy say when it really sends a call, which can be well after the call got its permit.

use fleetcap_agent::{admission::SpentPermits, clock::SystemClock, pool::TooLate};

/// Among the extensions of a request that has spent a rate's permit. Internal to fleetcap.
#[derive(Clone)]
pub struct SendNotice(pub(crate) SpentPermits);

impl SendNotice {
    /// Call it just before each send. If it fails, the call must not be sent.
    pub fn give(&mut self) -> Result<(), TooLate> {
        self.0.restart_cooling(&SystemClock)
    }
}
