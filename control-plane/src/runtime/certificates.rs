//! What a node's certificate files hold.

use std::path::Path;

use fleetcap_transport::{
    tls::{self, Acceptor, ClientCertificates, Identity},
    tls_faults::{HAS_NO_NAMES, IS_AN_AUTHORITY},
};
use x509_parser::certificate::X509Certificate;

/// Each in DER.
#[derive(PartialEq)]
pub struct Certificates {
    chain: Vec<Vec<u8>>,
    pub roots: Vec<Vec<u8>>,
}

impl Certificates {
    pub fn read(identity: &Identity, roots: Option<&Path>) -> Result<Self, String> {
        // A new certificate that does not fit its key is not being served, so the old one still counts.
        Acceptor::new(identity.clone(), ClientCertificates::Ignored, &[])?;
        let read =
            |path: &Path| tls::certificates(path).map(|all| all.iter().map(|der| der.to_vec()).collect());
        Ok(Self { chain: read(&identity.cert)?, roots: roots.map(read).transpose()?.unwrap_or_default() })
    }

    /// In seconds since 1970, of the first in its chain to expire.
    pub fn own_expiry(&self) -> i64 {
        parsed(&self.chain).map(expiry).min().unwrap_or_default()
    }

    /// Of the last root to expire, since an old one may stay in the file after it has been replaced.
    pub fn roots_expiry(&self) -> Option<i64> {
        parsed(&self.roots).map(expiry).max()
    }

    /// As OpenSSL prints it.
    pub fn serial(&self) -> String {
        let bytes = parsed(&self.chain).next().map(|own| own.serial.to_bytes_be()).unwrap_or_default();
        bytes.iter().map(|byte| format!("{byte:02X}")).collect()
    }

    /// Why other nodes and agents will refuse its certificate. Other clients may not.
    pub fn flaw(&self) -> Option<&'static str> {
        let own = parsed(&self.chain).next()?;
        let has_no_names = matches!(own.subject_alternative_name(), Ok(None));
        own.is_ca().then_some(IS_AN_AUTHORITY).or(has_no_names.then_some(HAS_NO_NAMES))
    }
}

/// One that cannot be parsed is for the TLS library to judge, and must not keep the node from starting.
fn parsed(all: &[Vec<u8>]) -> impl Iterator<Item = X509Certificate<'_>> {
    all.iter().filter_map(|der| Some(x509_parser::parse_x509_certificate(der).ok()?.1))
}

fn expiry(certificate: X509Certificate<'_>) -> i64 {
    certificate.validity().not_after.timestamp()
}
