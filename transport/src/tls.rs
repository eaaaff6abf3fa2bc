//! TLS settings from PEM files, for either end of a connection.

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use rustls::{
    ClientConfig, RootCertStore, ServerConfig,
    crypto::{CryptoProvider, SupportedKxGroup, ring::kx_group},
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::WebPkiClientVerifier,
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
};
use tokio_rustls::{LazyConfigAcceptor, server::TlsStream};

use crate::{Reloading, tls_faults::explain};

/// The quick ones first.
static KEY_EXCHANGES: [&dyn SupportedKxGroup; 3] =
    [kx_group::X25519, kx_group::SECP256R1, kx_group::SECP384R1];
static QUICK_KEY_EXCHANGES: &[&dyn SupportedKxGroup] = KEY_EXCHANGES.split_at(2).0;

/// A certificate, with any intermediates after it, and its key.
#[derive(Clone, Debug)]
pub struct Identity {
    pub cert: PathBuf,
    pub key: PathBuf,
}

/// A connection, with or without TLS.
pub trait Socket: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Socket for T {}

/// A listener's TLS. Each new connection gets the files as they are then.
#[derive(Clone)]
pub struct Acceptor(Arc<Reloading<ServerConfigs>>);

/// rustls picks P-384 whenever both ends have it, whatever their order. Such a handshake takes milliseconds, and a whole
/// fleet makes them at once. So only a client that has no quicker key exchange is offered it.
struct ServerConfigs {
    quick: Arc<ServerConfig>,
    any: Arc<ServerConfig>,
}

/// What a listener asks of clients, and whose certificates it believes.
#[derive(Clone)]
pub enum ClientCertificates {
    Ignored,
    Optional(PathBuf),
    Required(PathBuf),
}

impl Acceptor {
    pub fn new(
        identity: Identity,
        clients: ClientCertificates,
        protocols: &'static [&str],
    ) -> Result<Self, String> {
        let load = move || {
            let config = |key_exchanges| {
                let mut config = server_config(&identity, &clients, provider(key_exchanges))?;
                config.alpn_protocols = protocols.iter().map(|name| name.as_bytes().into()).collect();
                Ok::<_, String>(Arc::new(config))
            };
            Ok(ServerConfigs { quick: config(QUICK_KEY_EXCHANGES)?, any: config(&KEY_EXCHANGES)? })
        };
        Reloading::new(load).map(Self)
    }

    pub async fn handshake(&self, socket: TcpStream) -> io::Result<TlsStream<TcpStream>> {
        let begun = LazyConfigAcceptor::new(Default::default(), socket).await?;
        let offered = begun.client_hello().named_groups().unwrap_or_default();
        let can_be_quick = QUICK_KEY_EXCHANGES.iter().any(|group| offered.contains(&group.name()));
        let configs = self.0.get();
        begun.into_stream(if can_be_quick { &configs.quick } else { &configs.any }.clone()).await
    }

    /// Also gives the DNS and URI names in the client's certificate, if it showed one.
    pub async fn accept(&self, socket: TcpStream) -> io::Result<(Box<dyn Socket>, Vec<String>)> {
        let stream = self.handshake(socket).await?;
        let leaf = stream.get_ref().1.peer_certificates().and_then(|chain| chain.first());
        let names = leaf
            .and_then(|leaf| webpki::EndEntityCert::try_from(leaf).ok())
            .map(|leaf| leaf.valid_dns_names().chain(leaf.valid_uri_names()).map(String::from).collect());
        Ok((Box::new(stream), names.unwrap_or_default()))
    }
}

fn server_config(
    identity: &Identity,
    clients: &ClientCertificates,
    provider: Arc<CryptoProvider>,
) -> Result<ServerConfig, String> {
    let verifier = |ca| {
        roots_in(ca).map(|roots| WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone()))
    };
    let verifier = match clients {
        ClientCertificates::Ignored => Ok(WebPkiClientVerifier::no_client_auth()),
        ClientCertificates::Optional(ca) => verifier(ca)?.allow_unauthenticated().build(),
        ClientCertificates::Required(ca) => verifier(ca)?.build(),
    };
    let builder =
        ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions().map_err(text)?;
    identity.load(|chain, key| {
        let verifier = verifier.map_err(|problem| rustls::Error::General(text(problem)))?;
        builder.with_client_cert_verifier(verifier).with_single_cert(chain, key)
    })
}

pub fn client_config(roots: RootCertStore, identity: Option<&Identity>) -> Result<ClientConfig, String> {
    let builder = ClientConfig::builder_with_provider(provider(&KEY_EXCHANGES))
        .with_safe_default_protocol_versions()
        .map_err(text)?;
    let builder = builder.with_root_certificates(roots);
    match identity {
        Some(identity) => identity.load(|chain, key| builder.with_client_auth_cert(chain, key)),
        None => Ok(builder.with_no_client_auth()),
    }
}

pub fn roots_in(path: &Path) -> Result<RootCertStore, String> {
    let mut roots = RootCertStore::empty();
    let added = certificates(path)?.into_iter().try_for_each(|root| roots.add(root));
    added.map(|()| roots).map_err(|problem| format!("{path:?} has a bad certificate: {problem}"))
}

impl Identity {
    fn load<T>(
        &self,
        use_it: impl FnOnce(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>) -> Result<T, rustls::Error>,
    ) -> Result<T, String> {
        let Self { cert, key } = self;
        // The parser's own error can quote the file.
        let secret = PrivateKeyDer::from_pem_slice(read(key)?.as_bytes())
            .map_err(|_| format!("{key:?} has no unencrypted key in PEM form"))?;
        use_it(certificates(cert)?, secret)
            .map_err(|problem| format!("{key:?} cannot be used with {cert:?}: {}", explain(&problem)))
    }
}

pub fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, String> {
    let found: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(read(path)?.as_bytes()).collect();
    found
        .ok()
        .filter(|found| !found.is_empty())
        .ok_or_else(|| format!("{path:?} has no certificate in PEM form"))
}

/// A small text file, without the mark that some editors put first.
pub(crate) fn read(path: &Path) -> Result<String, String> {
    let text = std::fs::read_to_string(path).map_err(|problem| format!("cannot read {path:?}: {problem}"))?;
    Ok(text.trim_start_matches('\u{feff}').into())
}

#[allow(deprecated, reason = "ring has no post-quantum algorithms, but builds with only a C compiler")]
fn provider(key_exchanges: &[&'static dyn SupportedKxGroup]) -> Arc<CryptoProvider> {
    CryptoProvider { kx_groups: key_exchanges.into(), ..rustls::crypto::ring::default_provider() }.into()
}

fn text(problem: impl ToString) -> String {
    problem.to_string()
}
