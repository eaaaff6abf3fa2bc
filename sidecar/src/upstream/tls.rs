//! Whom a route trusts, and who it says that it is.

use anyhow::{Error, ensure};
use fleetcap_proto::tls;
use http::uri::Scheme;
use rustls::{ClientConfig, RootCertStore};

use crate::config::Upstream;

pub fn client_config(upstream: &Upstream) -> anyhow::Result<ClientConfig> {
    let mut roots = RootCertStore::empty();
    match &upstream.ca_file {
        Some(path) => roots = tls::roots_in(path).map_err(Error::msg)?,
        None if upstream.url.scheme() == Some(&Scheme::HTTPS) => {
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
            ensure!(!roots.is_empty(), "this system has no root certificates; install them, or set ca_file");
        }
        None => {}
    }
    tls::client_config(roots, upstream.identity.as_ref()).map_err(Error::msg)
}
