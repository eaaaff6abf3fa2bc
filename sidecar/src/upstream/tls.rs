//! Whom a route trusts, and who it says that it is.

use anyhow::{Error, ensure};
use fleetcap_transport::tls;
use rustls::{ClientConfig, RootCertStore};

use crate::config::Upstream;

pub fn for_upstream(upstream: &Upstream) -> anyhow::Result<ClientConfig> {
    let roots = match &upstream.ca_file {
        Some(path) => tls::roots_in(path).map_err(Error::msg)?,
        None => with_system_roots(RootCertStore::empty())?,
    };
    tls::client_config(roots, upstream.identity.as_ref()).map_err(Error::msg)
}

/// A site's proxy may have a public certificate or a private one. It is not shown the upstream's client certificate.
pub fn for_proxy(upstream: &Upstream) -> anyhow::Result<ClientConfig> {
    let roots = upstream.ca_file.as_deref().map_or(Ok(RootCertStore::empty()), tls::roots_in);
    tls::client_config(with_system_roots(roots.map_err(Error::msg)?)?, None).map_err(Error::msg)
}

fn with_system_roots(mut roots: RootCertStore) -> anyhow::Result<RootCertStore> {
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    ensure!(!roots.is_empty(), "this system has no root certificates; install them, or set ca_file");
    Ok(roots)
}
