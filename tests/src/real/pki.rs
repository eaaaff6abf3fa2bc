//! A certificate authority for one test.

use std::{fs, path::PathBuf};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tempfile::TempDir;

pub struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    dir: TempDir,
}

impl Default for Authority {
    fn default() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, format!("test authority {}", fastrand::u32(..)));
        let issuer = CertifiedIssuer::self_signed(params, new_key()).unwrap();
        let authority = Self { issuer, dir: tempfile::tempdir().unwrap() };
        fs::write(authority.ca_file(), authority.issuer.pem()).unwrap();
        authority
    }
}

impl Authority {
    pub fn path(&self, name: &str) -> String {
        self.dir.path().join(name).display().to_string()
    }

    pub fn ca_file(&self) -> PathBuf {
        self.path("ca.pem").into()
    }

    /// The files of a certificate and of its key, for these host names and addresses.
    pub fn issue(&self, names: &[&str]) -> [String; 2] {
        self.issue_until(names, 4_000)
    }

    /// It expires as that year begins.
    pub fn issue_until(&self, names: &[&str], year: i32) -> [String; 2] {
        let key = new_key();
        let mut params =
            CertificateParams::new(names.iter().map(|name| name.to_string()).collect::<Vec<_>>()).unwrap();
        params.not_after = rcgen::date_time_ymd(year, 1, 1);
        let files = ["pem", "key"].map(|kind| self.path(&format!("{}.{kind}", names[0])));
        fs::write(&files[0], params.signed_by(&key, &self.issuer).unwrap().pem()).unwrap();
        fs::write(&files[1], key.serialize_pem()).unwrap();
        files
    }
}

/// The kind that most authorities issue.
fn new_key() -> KeyPair {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap()
}
