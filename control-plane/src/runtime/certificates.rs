//! When a node's certificates expire.

use std::path::Path;

use fleetcap_transport::tls::{self, Acceptor, ClientCertificates, Identity};

/// In seconds since 1970.
pub struct Expiry {
    /// Of the first in its chain to expire.
    pub own: i64,
    /// Of the last root to expire, since an old one may stay in the file after it has been replaced.
    pub roots: Option<i64>,
}

impl Expiry {
    pub fn read(identity: &Identity, roots: Option<&Path>) -> Result<Self, String> {
        // A new certificate that does not fit its key is not being served, so the old one's time still counts.
        Acceptor::new(identity.clone(), ClientCertificates::Ignored, &[])?;
        let own = expiry_times(&identity.cert)?.into_iter().min().unwrap_or_default();
        Ok(Self { own, roots: roots.map(expiry_times).transpose()?.into_iter().flatten().max() })
    }
}

/// One that cannot be parsed is for the TLS library to judge, and must not keep the node from starting.
fn expiry_times(path: &Path) -> Result<Vec<i64>, String> {
    let all = tls::certificates(path)?;
    let parsed = all.iter().filter_map(|der| x509_parser::parse_x509_certificate(der).ok());
    Ok(parsed.map(|(_, certificate)| certificate.validity().not_after.timestamp()).collect())
}
