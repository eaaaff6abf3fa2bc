//! Finds the IP addresses behind an address.

use std::{io, net::SocketAddr, pin::Pin, sync::Arc};

use crate::Address;

type Finding = Pin<Box<dyn Future<Output = io::Result<Vec<SocketAddr>>> + Send>>;

/// By default it asks DNS.
#[derive(Clone)]
pub struct Lookup(Arc<dyn Fn(Address) -> Finding + Send + Sync>);

impl Lookup {
    pub fn new<F>(find: impl Fn(Address) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = io::Result<Vec<SocketAddr>>> + Send + 'static,
    {
        Self(Arc::new(move |address| Box::pin(find(address))))
    }

    pub fn find(&self, address: Address) -> Finding {
        self.0(address)
    }
}

impl Default for Lookup {
    fn default() -> Self {
        Self::new(async |address| Ok(tokio::net::lookup_host(address.as_str()).await?.collect()))
    }
}
