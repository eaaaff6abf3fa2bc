//! What a caller shows to a node, and expects of it.

use std::{
    fmt,
    path::{Path, PathBuf},
    str::FromStr,
    sync::{Arc, atomic::AtomicBool},
};

use rustls::{ClientConfig, pki_types::ServerName};

use crate::{Reloading, tls};

const TOKEN_BYTES: std::ops::RangeInclusive<usize> = 16..=4_096;

/// The default shows nothing, and does not use TLS.
#[derive(Clone, Default)]
pub struct Credentials {
    pub(crate) tls: Option<Arc<Reloading<ClientConfig>>>,
    /// By default, the host that is dialled.
    pub(crate) server_name: Option<ServerName<'static>>,
    /// A call has been answered since the last connection, so the next need not wait to hear that its certificate is good.
    pub(crate) was_answered: Arc<AtomicBool>,
    pub(crate) token: Option<Arc<Reloading<Option<Token>>>>,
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
    pub tls_server_name: Option<String>,
}

impl CredentialSources {
    /// Fills in what is not set. A variable that is empty is not set.
    pub fn or_from_env(self) -> Self {
        let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty());
        let text = |name| Some(variable(name)?.to_string_lossy().into_owned());
        let path = |given: Option<PathBuf>, name| given.or_else(|| variable(name).map(PathBuf::from));
        Self {
            token_file: if self.token.is_none() {
                path(self.token_file, "FLEETCAP_TOKEN_FILE")
            } else {
                self.token_file
            },
            token: self.token.or_else(|| text("FLEETCAP_TOKEN")),
            tls_ca: path(self.tls_ca, "FLEETCAP_TLS_CA"),
            tls_cert: path(self.tls_cert, "FLEETCAP_TLS_CERT"),
            tls_key: path(self.tls_key, "FLEETCAP_TLS_KEY"),
            tls_server_name: self.tls_server_name.or_else(|| text("FLEETCAP_TLS_SERVER_NAME")),
        }
    }

    pub fn load(self) -> Result<Credentials, String> {
        let identity = match (self.tls_cert, self.tls_key, &self.tls_ca) {
            (Some(cert), Some(key), Some(_)) => Some(tls::Identity { cert, key }),
            (None, None, _) => None,
            _ => return Err("a client certificate needs all of tls_cert, tls_key and tls_ca".into()),
        };
        let server_name = match (self.tls_server_name, &self.tls_ca) {
            (None, _) => None,
            (Some(_), None) => return Err("tls_server_name needs tls_ca, which turns TLS on".into()),
            (Some(name), Some(_)) => Some(ServerName::try_from(name.trim().to_owned()).map_err(|_| {
                format!(
                    "tls_server_name: {name:?} is not a host's name; give one with no port and no wildcard"
                )
            })?),
        };
        let load_tls = |ca: PathBuf| {
            Reloading::new(move || {
                let mut config = tls::client_config(tls::roots_in(&ca)?, identity.as_ref())?;
                config.alpn_protocols = vec![b"h2".into()];
                Ok(config)
            })
        };
        let credentials =
            Credentials { tls: self.tls_ca.map(load_tls).transpose()?, server_name, ..Default::default() };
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
