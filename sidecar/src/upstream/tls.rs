//! Whom a route trusts, and who it says that it is.

use std::path::Path;

use anyhow::{Context, ensure};
use http::uri::Scheme;
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};

use crate::config::Upstream;

#[allow(deprecated, reason = "ring has no post-quantum algorithms, but builds with only a C compiler")]
pub fn client_config(upstream: &Upstream) -> anyhow::Result<ClientConfig> {
    let mut roots = RootCertStore::empty();
    match &upstream.ca_file {
        Some(path) => certificates(path)
            .context("ca_file")?
            .into_iter()
            .try_for_each(|root| roots.add(root))
            .context("ca_file")?,
        None if upstream.url.scheme() == Some(&Scheme::HTTPS) => {
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
            ensure!(!roots.is_empty(), "this system has no root certificates; install them, or set ca_file");
        }
        None => {}
    }
    let builder = ClientConfig::builder_with_provider(rustls::crypto::ring::default_provider().into())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots);
    let Some((chain, key)) = &upstream.identity else { return Ok(builder.with_no_client_auth()) };
    let key = PrivateKeyDer::from_pem_file(key)
        .with_context(|| format!("key_file: cannot read a key from {key:?}"))?;
    builder
        .with_client_auth_cert(certificates(chain).context("cert_file")?, key)
        .context("key_file does not go with cert_file")
}

fn certificates(path: &Path) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let found: Vec<_> = CertificateDer::pem_file_iter(path)
        .and_then(Iterator::collect)
        .with_context(|| format!("cannot read {path:?}"))?;
    ensure!(!found.is_empty(), "{path:?} has no certificate in PEM form");
    Ok(found)
}
