//! Says what a TLS error means, and what to do about it.

use std::{error::Error, io};

use rustls::{AlertDescription as Alert, CertificateError::*, Error as TlsError, InvalidMessage};

use crate::causes;

/// A node's whole answer to a call in plain text.
pub const NODE_USES_TLS: &str =
    "the node uses TLS, and this call is in plain text; give its CA with --tls-ca or tls_ca";
pub const IS_AN_AUTHORITY: &str = "the certificate is marked as a CA's, as plain `openssl req -x509` marks it; make it \
    again with `-addext basicConstraints=CA:FALSE`, or use `fleetcap init`";
pub const HAS_NO_NAMES: &str = "the certificate has no subjectAltName, and its common name does not count; make it \
    again with `-addext subjectAltName=DNS:NAME`, or use `fleetcap init`";
const IS_VERSION_1: &str = "the certificate is of X.509 version 1, as plain `openssl x509 -req` makes it; sign it again \
    with a subjectAltName (`-copy_extensions copy` or `-extfile`), or use `fleetcap init`";
const KEY_KINDS: &str = "use P-256, P-384, Ed25519, or RSA of 2,048 to 4,096 bits";

/// Whether the two ends are not set up for each other, which no wait can mend.
pub fn is_mismatch(error: &(dyn Error + 'static)) -> bool {
    match tls_error_in(error) {
        // That is the node's own trouble, and every client has it.
        Some(TlsError::InvalidCertificate(Expired | ExpiredContext { .. })) => false,
        Some(TlsError::InvalidCertificate(NotValidYet | NotValidYetContext { .. })) => false,
        Some(
            TlsError::InvalidCertificate(_) | TlsError::InvalidMessage(InvalidMessage::InvalidContentType),
        ) => true,
        Some(TlsError::AlertReceived(alert)) => is_about_our_certificate(*alert),
        Some(_) => false,
        None => error.downcast_ref::<tonic::Status>().is_some_and(|status| status.message() == NODE_USES_TLS),
    }
}

pub(crate) fn tls_error_in<'a>(error: &'a (dyn Error + 'static)) -> Option<&'a TlsError> {
    // An I/O error's source is not the error that it wraps, but that one's source.
    let unwrapped =
        |error: &'a (dyn Error + 'static)| error.downcast_ref::<io::Error>()?.get_ref()?.downcast_ref();
    std::iter::once(error).chain(causes(error)).find_map(unwrapped)
}

pub(crate) fn explain(error: &TlsError) -> String {
    match error {
        TlsError::InvalidCertificate(Other(other)) => match other.0.downcast_ref() {
            Some(webpki::Error::CaUsedAsEndEntity) => IS_AN_AUTHORITY.into(),
            Some(webpki::Error::UnsupportedCertVersion) => IS_VERSION_1.into(),
            _ => error.to_string(),
        },
        TlsError::InvalidCertificate(
            UnsupportedSignatureAlgorithmContext { .. }
            | UnsupportedSignatureAlgorithmForPublicKeyContext { .. },
        ) => format!(
            "the certificate's CA signs in a way that is not supported, as with P-521 or SHA-1; {KEY_KINDS}, and SHA-256"
        ),
        TlsError::InvalidCertificate(NotValidForNameContext { presented, .. }) if presented.is_empty() => {
            HAS_NO_NAMES.into()
        }
        TlsError::InvalidCertificate(NotValidForName | NotValidForNameContext { .. }) => {
            format!("{error}; dial one of its names, or give one with --tls-server-name or tls_server_name")
        }
        TlsError::InvalidCertificate(UnknownIssuer | BadSignature) => {
            "the certificate is not from a CA that is trusted here; give its CA with --tls-ca or tls_ca"
                .into()
        }
        TlsError::InvalidMessage(InvalidMessage::InvalidContentType) => {
            "the other end answered in plain text, so it does not use TLS; leave out --tls-ca or tls_ca"
                .into()
        }
        TlsError::AlertReceived(alert) if is_about_our_certificate(*alert) => format!(
            "the other end refused this client's certificate ({alert:?}); it must be in date, be from a CA that is \
             trusted there, allow client use, and not be marked as a CA's"
        ),
        TlsError::General(text) if text.contains("parse private key") => {
            format!("the key is of a kind that is not supported, such as P-521; {KEY_KINDS}")
        }
        _ => error.to_string(),
    }
}

fn is_about_our_certificate(alert: Alert) -> bool {
    use Alert::*;
    matches!(
        alert,
        BadCertificate
            | CertificateExpired
            | CertificateUnknown
            | DecryptError
            | UnknownCA
            | UnsupportedCertificate
    )
}
