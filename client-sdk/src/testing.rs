//! For testing an application's refusal and lease-loss paths with no cluster.

use fleetcap_agent::{
    admission::Source,
    pool::{LocalCap, Refusal},
};

use crate::{Bulkhead, Client, ConfigError, Reason};

/// A limit that a test controls. Its bulkheads are real ones: only the control plane is missing.
///
/// ```
/// use fleetcap_sdk::{Reason, testing::FakeLimit};
///
/// let limit = FakeLimit::new("fraud-vendor", 1);
/// let permit = limit.bulkhead().try_acquire().unwrap();
/// assert_eq!(limit.bulkhead().try_acquire().unwrap_err().reason(), Reason::Full);
///
/// limit.lose_lease();
/// assert!(permit.is_lost());
/// assert_eq!(limit.bulkhead().try_acquire().unwrap_err().reason(), Reason::NoLease);
/// ```
#[derive(Clone, Debug)]
pub struct FakeLimit {
    client: Client,
    bulkhead: Bulkhead,
}

impl FakeLimit {
    /// A cancelled call's permit lingers for next to no time.
    ///
    /// # Panics
    ///
    /// If no real limit could have that name or that cap.
    pub fn new(name: &str, max_concurrent: u32) -> Self {
        Self::checked(name, max_concurrent).expect("a fake limit must be a valid one")
    }

    /// Internal to fleetcap.
    #[doc(hidden)]
    pub fn checked(name: &str, max_concurrent: u32) -> Result<Self, ConfigError> {
        let builder = Client::builder().name("fake").cancel_linger(std::time::Duration::ZERO);
        let client = builder.local_cap(name, max_concurrent).build_local()?;
        Ok(Self { bulkhead: client.bulkhead(name), client })
    }

    /// A client that has this limit and no other.
    pub fn client(&self) -> Client {
        self.client.clone()
    }

    /// A handle on the limit, with the default settings. Classes and keys make no difference to it.
    pub fn bulkhead(&self) -> Bulkhead {
        self.bulkhead.clone()
    }

    /// How many permits are held.
    pub fn in_flight(&self) -> u32 {
        self.cap().semaphore.in_flight()
    }

    /// Running calls finish, and a raise wakes waiters.
    pub fn set_max_concurrent(&self, max_concurrent: u32) {
        self.cap().semaphore.allow(max_concurrent);
    }

    /// Refuses every new or waiting call, until [`recover`](Self::recover).
    pub fn refuse_with(&self, reason: Reason) {
        self.cap().refuse_with(Refusal::ALL.into_iter().find(|refusal| Reason::of(*refusal) == reason));
    }

    /// Ends running calls as a lost lease does, and refuses new ones with [`Reason::NoLease`].
    pub fn lose_lease(&self) {
        self.refuse_with(Reason::NoLease);
        self.cap().loss.lose_calls();
    }

    /// Admits calls again.
    pub fn recover(&self) {
        self.cap().refuse_with(None);
    }

    fn cap(&self) -> &LocalCap {
        let Source::Local(cap) = &self.bulkhead.state().source else {
            unreachable!("its client is a local one")
        };
        cap
    }
}
