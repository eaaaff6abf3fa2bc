//! What a caller shows to a node, and the channel that shows it.

use std::{
    fmt, io,
    path::{Path, PathBuf},
    str::FromStr,
    sync::Arc,
    task::{Context, Poll},
};

use fleetcap_proto::version;
use hyper_util::rt::TokioIo;
use rustls::{ClientConfig, pki_types::ServerName};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tonic::{
    body::Body,
    codegen::http::{HeaderValue, Request, Response, header::AUTHORIZATION},
    transport::{self, Endpoint, Uri},
};
use tower::{BoxError, Service, service_fn};

use crate::{Address, Reloading, tls};

const TOKEN_BYTES: std::ops::RangeInclusive<usize> = 16..=4_096;

/// The default shows nothing, and does not use TLS.
#[derive(Clone, Default)]
pub struct Credentials {
    tls: Option<Arc<Reloading<ClientConfig>>>,
    token: Option<Arc<Reloading<Option<Token>>>>,
}

/// A bearer token. It is never printed.
#[derive(Clone, PartialEq)]
pub struct Token(String);

/// Where credentials come from.
#[derive(Clone, Default)]
pub struct CredentialSources {
    pub token: Option<String>,
    pub token_file: Option<PathBuf>,
    pub tls_ca: Option<PathBuf>,
    pub tls_cert: Option<PathBuf>,
    pub tls_key: Option<PathBuf>,
}

#[derive(Clone)]
pub struct Channel {
    inner: transport::Channel,
    token: Option<Arc<Reloading<Option<Token>>>>,
}

impl CredentialSources {
    /// Fills in what is not set. A variable that is empty is not set.
    pub fn or_from_env(self) -> Self {
        let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty());
        let path = |given: Option<PathBuf>, name| given.or_else(|| variable(name).map(PathBuf::from));
        Self {
            token_file: if self.token.is_none() {
                path(self.token_file, "FLEETCAP_TOKEN_FILE")
            } else {
                self.token_file
            },
            token: self.token.or_else(|| Some(variable("FLEETCAP_TOKEN")?.to_string_lossy().into_owned())),
            tls_ca: path(self.tls_ca, "FLEETCAP_TLS_CA"),
            tls_cert: path(self.tls_cert, "FLEETCAP_TLS_CERT"),
            tls_key: path(self.tls_key, "FLEETCAP_TLS_KEY"),
        }
    }

    pub fn load(self) -> Result<Credentials, String> {
        let identity = match (self.tls_cert, self.tls_key, &self.tls_ca) {
            (Some(cert), Some(key), Some(_)) => Some(tls::Identity { cert, key }),
            (None, None, _) => None,
            _ => return Err("a client certificate needs all of tls_cert, tls_key and tls_ca".into()),
        };
        let load_tls = |ca: PathBuf| {
            Reloading::new(move || {
                let mut config = tls::client_config(tls::roots_in(&ca)?, identity.as_ref())?;
                config.alpn_protocols = vec![b"h2".into()];
                Ok(config)
            })
        };
        let credentials = Credentials { tls: self.tls_ca.map(load_tls).transpose()?, token: None };
        match (self.token_file, self.token) {
            (Some(path), _) => credentials.with_token(move || Ok(Token::all_in(&path)?.into_iter().next())),
            (None, Some(token)) => credentials.with_token(move || token.parse().map(Some)),
            (None, None) => Ok(credentials),
        }
    }
}

impl fmt::Debug for CredentialSources {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CredentialSources").finish_non_exhaustive()
    }
}

impl Credentials {
    pub fn with_token(
        self,
        load: impl Fn() -> Result<Option<Token>, String> + Send + Sync + 'static,
    ) -> Result<Self, String> {
        Ok(Self { token: Some(Reloading::new(load)?), ..self })
    }

    pub fn uses_tls(&self) -> bool {
        self.tls.is_some()
    }

    /// It connects when first used. `endpoint` says where to, and `address` whose certificate to expect there.
    pub fn channel(&self, endpoint: Endpoint, address: &Address) -> Channel {
        let token = self.token.clone();
        let Some(tls) = self.tls.clone() else { return Channel { inner: endpoint.connect_lazy(), token } };
        let (host, origin) =
            (address.host().to_owned(), format!("https://{address}").parse().unwrap_or_default());
        let connect = move |target: Uri| {
            let (connector, host) = (TlsConnector::from(tls.get()), host.clone());
            async move {
                let socket = TcpStream::connect(target.authority().map_or("", |it| it.as_str())).await?;
                socket.set_nodelay(true)?;
                let name = ServerName::try_from(host).map_err(io::Error::other)?;
                Ok::<_, BoxError>(TokioIo::new(connector.connect(name, socket).await?))
            }
        };
        Channel { inner: endpoint.origin(origin).connect_with_connector_lazy(service_fn(connect)), token }
    }
}

impl Token {
    /// One on each line, and at least one.
    pub fn all_in(path: &Path) -> Result<Vec<Self>, String> {
        let text = tls::read(path)?;
        let lines = text
            .trim()
            .split('\n')
            .enumerate()
            .filter(|(index, line)| *index == 0 || !line.trim().is_empty());
        lines.map(|(_, line)| line.parse().map_err(|problem| format!("{path:?}: {problem}"))).collect()
    }

    pub fn as_bytes(&self) -> &[u8] {
        self.0.as_bytes()
    }
}

impl FromStr for Token {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        if TOKEN_BYTES.contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Ok(Self(text.into()));
        }
        let (least, most) = TOKEN_BYTES.into_inner();
        Err(format!("a token is {least} to {most} ASCII characters, with no spaces"))
    }
}

impl Service<Request<Body>> for Channel {
    type Response = Response<Body>;
    type Error = transport::Error;
    type Future = transport::channel::ResponseFuture;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, mut request: Request<Body>) -> Self::Future {
        request.headers_mut().entry(version::HEADER).or_insert_with(|| version::Spoken::OURS.into());
        if let Some(token) = &self.token
            && let Some(Token(token)) = &*token.get()
            && let Ok(mut value) = HeaderValue::try_from(format!("Bearer {token}"))
        {
            value.set_sensitive(true);
            request.headers_mut().insert(AUTHORIZATION, value);
        }
        self.inner.call(request)
    }
}
