//! Tells when a connection should give way to a new one, so that a busy route follows a change in DNS.

use std::{
    net::IpAddr,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::{net::lookup_host, time::sleep};

const LOOKUP_INTERVAL: Duration = Duration::from_secs(5);
/// For changes that no look-up here can see: behind a proxy, or a name that has gained addresses.
const MAX_AGE: Duration = Duration::from_secs(60);

/// The name's addresses, and when they were asked for.
#[derive(Default)]
pub struct Directory(Mutex<Option<(Instant, Vec<IpAddr>)>>);

/// Where and when one connection was made.
pub struct Listing {
    directory: Arc<Directory>,
    address: IpAddr,
    made_at: Instant,
}

impl Directory {
    pub fn start(host: &str) -> Arc<Self> {
        let directory = Arc::<Self>::default();
        if host.parse::<IpAddr>().is_err() {
            tokio::spawn(refresh(Arc::downgrade(&directory), host.into()));
        }
        directory
    }

    pub fn list(self: &Arc<Self>, address: IpAddr) -> Listing {
        Listing { directory: self.clone(), address, made_at: Instant::now() }
    }
}

impl Listing {
    pub fn is_current(&self, now: Instant) -> bool {
        let has_moved =
            |(asked_at, found): &(_, Vec<_>)| *asked_at > self.made_at && !found.contains(&self.address);
        now < self.made_at + MAX_AGE && !self.directory.0.lock().as_ref().is_some_and(has_moved)
    }
}

async fn refresh(directory: Weak<Directory>, host: String) {
    while directory.strong_count() > 0 {
        sleep(LOOKUP_INTERVAL).await;
        let (has_connections, asked_at) = (directory.strong_count() > 1, Instant::now());
        // A failed look-up changes nothing: working connections are worth most when no new one can be made.
        if has_connections
            && let Ok(found) = lookup_host((host.as_str(), 0)).await
            && let Some(directory) = directory.upgrade()
        {
            *directory.0.lock() = Some((asked_at, found.map(|address| address.ip()).collect()));
        }
    }
}

#[test]
fn a_connection_gives_way_when_its_address_is_dropped_or_it_is_old() {
    let (directory, [old, new]) =
        (Arc::<Directory>::default(), [1, 2].map(|last| IpAddr::from([127, 0, 0, last])));
    let listing = directory.list(old);
    let (before, after) = (listing.made_at - LOOKUP_INTERVAL, listing.made_at + LOOKUP_INTERVAL);
    for (asked_at, found, current) in
        [(after, vec![new, old], true), (before, vec![new], true), (after, vec![new], false)]
    {
        *directory.0.lock() = Some((asked_at, found));
        assert_eq!(listing.is_current(after), current);
        assert!(!listing.is_current(listing.made_at + MAX_AGE));
    }
}
