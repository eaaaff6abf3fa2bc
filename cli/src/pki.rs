//! Makes a cluster's certificates, tokens and callers, for `fleetcap init` and for the Helm chart.

use std::{
    net::IpAddr,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use anyhow::Context;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer,
    KeyPair, KeyUsagePurpose,
};
use x509_parser::{certificate::X509Certificate, extensions::GeneralName, pem::Pem};

const DAY: Duration = Duration::from_secs(86_400);
const ROOT_LIFETIME: Duration = DAY.saturating_mul(3_650);
const NODE_LIFETIME: Duration = DAY.saturating_mul(365);
/// For machines whose clocks are behind.
const BACKDATING: Duration = Duration::from_secs(3_600);
/// So that a port-forward needs no other name.
const LOOPBACK_NAMES: [&str; 3] = ["localhost", "127.0.0.1", "::1"];

/// A CA is its key. Its name follows from that, so a root that is signed again stands for the same CA.
pub struct Authority(KeyPair);

/// Both in PEM form.
pub struct Issued {
    pub certificate: String,
    pub key: String,
}

impl Authority {
    pub fn new() -> anyhow::Result<Self> {
        Ok(Self(KeyPair::generate()?))
    }

    pub fn from_key(pem: &str) -> anyhow::Result<Self> {
        KeyPair::from_pem(pem).map(Self).ok().context("it is not a CA's key that fleetcap made")
    }

    pub fn key(&self) -> String {
        self.0.serialize_pem()
    }

    pub fn root(&self, now: SystemTime) -> anyhow::Result<String> {
        Ok(self.root_params(now)?.self_signed(&self.0)?.pem())
    }

    /// The nodes' certificate, with which they serve and call each other.
    pub fn issue(&self, mut names: Vec<String>, now: SystemTime) -> anyhow::Result<Issued> {
        names.extend(LOOPBACK_NAMES.map(String::from));
        names.sort();
        names.dedup();
        let mut params = params("fleetcap nodes", names, now, NODE_LIFETIME)?;
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages =
            vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        params.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate()?;
        let certificate = params.signed_by(&key, &Issuer::new(self.root_params(now)?, &self.0))?.pem();
        Ok(Issued { certificate, key: key.serialize_pem() })
    }

    /// Whether the file has certificates that name this CA as their issuer, and each has under a third of its life left.
    pub fn should_renew(&self, pem: &str, now: SystemTime) -> bool {
        let now = now.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs() as i64;
        let is_due = |certificate: X509Certificate<'_>| {
            let is_own = certificate.issuer().iter_common_name().any(|it| it.as_str() == Ok(&self.name()));
            let [start, end] = [certificate.validity().not_before, certificate.validity().not_after]
                .map(|it| it.timestamp());
            is_own.then_some(end - now < (end - start) / 3)
        };
        let all = Pem::iter_from_buffer(pem.as_bytes()).map_while(Result::ok);
        all.filter_map(|pem| is_due(pem.parse_x509().ok()?)).min().unwrap_or(false)
    }

    fn name(&self) -> String {
        format!("fleetcap CA {}", hex(&self.0.public_key_raw()[1..9]))
    }

    fn root_params(&self, now: SystemTime) -> anyhow::Result<CertificateParams> {
        let mut params = params(&self.name(), Vec::new(), now, ROOT_LIFETIME)?;
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        Ok(params)
    }
}

/// Those of the first certificate in a file.
pub fn names_in(pem: &[u8]) -> Option<Vec<String>> {
    let pem = Pem::iter_from_buffer(pem).next()?.ok()?;
    let text = |name: &GeneralName<'_>| match name {
        GeneralName::DNSName(name) => Some(name.to_string()),
        GeneralName::IPAddress(bytes) => {
            let v4 = <[u8; 4]>::try_from(*bytes).map(IpAddr::from);
            v4.or_else(|_| <[u8; 16]>::try_from(*bytes).map(IpAddr::from)).ok().map(|ip| ip.to_string())
        }
        _ => None,
    };
    Some(
        pem.parse_x509()
            .ok()?
            .subject_alternative_name()
            .ok()??
            .value
            .general_names
            .iter()
            .filter_map(text)
            .collect(),
    )
}

fn params(
    common_name: &str,
    names: Vec<String>,
    now: SystemTime,
    lifetime: Duration,
) -> anyhow::Result<CertificateParams> {
    let mut params = CertificateParams::new(names)?;
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    (params.not_before, params.not_after) = ((now - BACKDATING).into(), (now + lifetime).into());
    params.serial_number = Some(random::<12>()?.to_vec().into());
    Ok(params)
}

/// `callers.yaml`, and a file with a new token for each of these callers. Each is given with its role.
pub fn callers(callers: &[(&str, &str)]) -> anyhow::Result<Vec<(String, String)>> {
    let (mut files, mut list) = (Vec::new(), String::from("callers:\n"));
    for (name, role) in callers {
        list += &format!("  - {{name: {name}, role: {role}, token_file: {name}.token}}\n");
        files.push((format!("{name}.token"), hex(&random::<32>()?) + "\n"));
    }
    files.push(("callers.yaml".into(), list));
    Ok(files)
}

fn random<const N: usize>() -> anyhow::Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).ok().context("the system has no random numbers")?;
    Ok(bytes)
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

#[test]
fn only_its_own_certificates_are_renewed_and_only_in_the_last_third_of_their_lives() {
    let (own, other, now) = (Authority::new().unwrap(), Authority::new().unwrap(), SystemTime::now());
    let own = Authority::from_key(&own.key()).unwrap();
    let (node, root) = (own.issue(Vec::new(), now).unwrap().certificate, own.root(now).unwrap());
    let is_due = |pem: &str, days: u32| own.should_renew(pem, now + DAY * days);
    assert_eq!([0, 240, 245, 400].map(|days| is_due(&node, days)), [false, false, true, true]);
    assert_eq!([2_400, 2_450].map(|days| is_due(&root, days)), [false, true]);
    assert!(!is_due(&(own.root(now + DAY * 2_450).unwrap() + &root), 2_450));
    assert!(!other.should_renew(&node, now + DAY * 400) && !is_due("", 400));
}
