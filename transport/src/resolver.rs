//! Looks a node's name up for each new connection, without being at the mercy of a slow name server.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use tokio::{
    sync::{Semaphore, watch},
    time::timeout,
};
use tonic::transport::Endpoint;

use crate::{Address, Lookup};

/// After this the last answer is used. Callers give up on a connection long before a resolver gives up on a server.
const LOOKUP_TIMEOUT: Duration = Duration::from_millis(200);

#[derive(Clone)]
pub struct Resolver {
    pub address: Address,
    lookup: Lookup,
    /// The last that were found, in order.
    known: watch::Sender<Vec<SocketAddr>>,
    one_lookup: Arc<Semaphore>,
}

impl Resolver {
    pub fn new(address: Address) -> Self {
        Self::by(Lookup::default(), address)
    }

    pub fn by(lookup: Lookup, address: Address) -> Self {
        Self { address, lookup, known: watch::Sender::default(), one_lookup: Arc::new(Semaphore::new(1)) }
    }

    /// Successive `turn`s go through the name's addresses. A look-up goes on even if this is cancelled.
    pub async fn endpoint(&self, turn: usize) -> io::Result<Endpoint> {
        let found = self.refresh(self.lookup.find(self.address.clone())).await?;
        let endpoint = Endpoint::from_shared(format!("http://{}", found[turn % found.len()]));
        Ok(endpoint.map_err(io::Error::other)?.origin(self.address.endpoint().uri().clone()))
    }

    async fn refresh(
        &self,
        lookup: impl Future<Output = io::Result<Vec<SocketAddr>>> + Send + 'static,
    ) -> io::Result<Vec<SocketAddr>> {
        let mut problem = io::Error::other(format!("{} has not been resolved", self.address));
        if let Ok(turn) = self.one_lookup.clone().try_acquire_owned() {
            let known = self.known.clone();
            let looking = tokio::spawn(async move {
                let _turn = turn;
                lookup.await.map(|found| {
                    known.send_modify(|known| {
                        *known = found;
                        known.sort();
                    })
                })
            });
            let time_limit = if self.known.borrow().is_empty() { Duration::MAX } else { LOOKUP_TIMEOUT };
            if let Ok(Ok(Err(error))) = timeout(time_limit, looking).await {
                problem = error;
            }
        }
        Some(self.known.borrow().clone()).filter(|known| !known.is_empty()).ok_or(problem)
    }
}

#[cfg(test)]
#[tokio::test(start_paused = true)]
async fn a_slow_answer_is_kept_for_the_next_attempt_and_the_last_one_serves_meanwhile() {
    let resolver = Resolver::new("node:1".parse().unwrap());
    let at = |port| vec![SocketAddr::from(([127, 0, 0, 1], port))];
    let slowly = |found| async move {
        tokio::time::sleep(Duration::from_secs(5)).await;
        Ok(found)
    };
    assert!(timeout(Duration::from_secs(1), resolver.refresh(slowly(at(1)))).await.is_err());
    for port in [1, 2] {
        tokio::time::sleep(Duration::from_secs(6)).await;
        assert_eq!(resolver.refresh(slowly(at(port + 1))).await.unwrap(), at(port));
    }
}
