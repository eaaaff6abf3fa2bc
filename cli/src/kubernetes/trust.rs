//! Checks the API server's certificate as Kubernetes' own clients do.
//!
//! Some clusters serve with the very certificate that they give out as their CA's, which the usual check refuses.

use std::{path::Path, sync::Arc};

use fleetcap_transport::tls;
use rustls::{
    ClientConfig, DigitallySignedStruct, Error, SignatureScheme,
    client::{
        WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    pki_types::{CertificateDer, ServerName, UnixTime},
};

#[derive(Debug)]
struct Verifier {
    roots: Vec<CertificateDer<'static>>,
    usual: Arc<WebPkiServerVerifier>,
}

pub fn client_config(ca_file: &Path) -> Result<ClientConfig, String> {
    let roots = tls::roots_in(ca_file)?;
    let mut config = tls::client_config(roots.clone(), None)?;
    let usual =
        WebPkiServerVerifier::builder_with_provider(roots.into(), config.crypto_provider().clone()).build();
    let verifier =
        Verifier { roots: tls::certificates(ca_file)?, usual: usual.map_err(|problem| problem.to_string())? };
    config.dangerous().set_certificate_verifier(Arc::new(verifier));
    Ok(config)
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        // The handshake's signature still shows that the server has the root's key, with which it could issue any name.
        if self.roots.iter().any(|root| root == own) {
            return Ok(ServerCertVerified::assertion());
        }
        self.usual.verify_server_cert(own, intermediates, name, ocsp, now)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.usual.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.usual.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.usual.supported_verify_schemes()
    }
}
