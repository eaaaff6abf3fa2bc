//! Checks a client's settings, and makes it.

use std::{collections::BTreeMap, fmt, path::PathBuf, time::Duration};

use fleetcap_agent::pool::PodCaps;
use fleetcap_proto::{
    LimitName,
    bounds::{MAX_CONCURRENT, MAX_POD_NAME_BYTES},
};
use fleetcap_transport::{Address, CredentialSources, Credentials};

use crate::{
    Client, ConfigError,
    connection::{Connection, Settings},
};

const DEFAULT_SERVER: &str = "127.0.0.1:7400";
const DEFAULT_CANCEL_LINGER: Duration = Duration::from_millis(100);
const DEFAULT_LONG_HOLD: Duration = Duration::from_secs(120);
const MIN_LONG_HOLD: Duration = Duration::from_millis(10);

/// Settings for a [`Client`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ClientBuilder {
    servers: Option<String>,
    credentials: CredentialSources,
    name: Option<String>,
    program: String,
    cancel_linger: Option<Duration>,
    long_hold: Option<Duration>,
    local_caps: BTreeMap<String, u32>,
    outage_caps: BTreeMap<String, u32>,
}

impl ClientBuilder {
    /// `HOST:PORT`, or several with commas between them. By default `FLEETCAP_SERVER`, or else `127.0.0.1:7400`.
    pub fn servers(mut self, servers: impl Into<String>) -> Self {
        self.servers = Some(servers.into());
        self
    }

    /// The program that a job runs, for operators to see. Internal to fleetcap.
    #[doc(hidden)]
    pub fn program(mut self, program: &str) -> Self {
        self.program = program[..program.floor_char_boundary(MAX_POD_NAME_BYTES)].into();
        self
    }

    /// A bearer token to show. By default `FLEETCAP_TOKEN`, if that is set.
    pub fn token(mut self, token: impl Into<String>) -> Self {
        (self.credentials.token, self.credentials.token_file) = (Some(token.into()), None);
        self
    }

    /// A file whose first line is the token. It is read again for each connection. By default `FLEETCAP_TOKEN_FILE`.
    pub fn token_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.credentials.token_file = Some(path.into());
        self
    }

    /// Turns TLS on, and trusts the roots in this PEM file. By default `FLEETCAP_TLS_CA`.
    pub fn tls_ca(mut self, path: impl Into<PathBuf>) -> Self {
        self.credentials.tls_ca = Some(path.into());
        self
    }

    /// PEM files with a client certificate and its key. They are read again for each connection. By default
    /// `FLEETCAP_TLS_CERT` and `FLEETCAP_TLS_KEY`.
    pub fn tls_identity(mut self, cert: impl Into<PathBuf>, key: impl Into<PathBuf>) -> Self {
        (self.credentials.tls_cert, self.credentials.tls_key) = (Some(cert.into()), Some(key.into()));
        self
    }

    /// The name to expect in the nodes' certificates, if that is not the host which is dialled. By default
    /// `FLEETCAP_TLS_SERVER_NAME`.
    pub fn tls_server_name(mut self, name: impl Into<String>) -> Self {
        self.credentials.tls_server_name = Some(name.into());
        self
    }

    /// What operators see this pod called: up to 128 bytes, not necessarily unique. By default the host's name.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = Some(name.into());
        self
    }

    /// How long a cancelled call keeps its permit, so that the other side notices first. By default 100 ms.
    pub fn cancel_linger(mut self, linger: Duration) -> Self {
        self.cancel_linger = Some(linger);
        self
    }

    /// A permit that is still held after between one and two times this is logged and counted, once. By default
    /// two minutes.
    pub fn long_hold(mut self, suspicious: Duration) -> Self {
        self.long_hold = Some(suspicious);
        self
    }

    /// Caps this client's own calls on a limit, over all its classes and keys, however many permits it could have.
    pub fn local_cap(mut self, limit: impl Into<String>, max_concurrent: u32) -> Self {
        self.local_caps.insert(limit.into(), max_concurrent);
        self
    }

    /// Lets this client run so many calls on a limit while it has no valid lease, even if it has never reached the
    /// cluster. By default none.
    ///
    /// This gives up part of the guarantee: the vendor can see the cap plus every pod's outage cap. It does not apply
    /// to a limit that the cluster has said is unknown or forbidden.
    pub fn outage_cap(mut self, limit: impl Into<String>, max_concurrent: u32) -> Self {
        self.outage_caps.insert(limit.into(), max_concurrent);
        self
    }

    /// Starts the client's thread, and returns at once.
    pub fn build(self) -> Result<Client, ConfigError> {
        let from_env =
            || std::env::var_os("FLEETCAP_SERVER").map(|value| value.to_string_lossy().into_owned());
        let servers = self.servers.clone().or_else(from_env).unwrap_or_else(|| DEFAULT_SERVER.into());
        let servers = Address::parse_list(&servers).map_err(|problem| error("servers", problem))?;
        let credentials =
            self.credentials.clone().or_from_env().load().map_err(|problem| error("credentials", problem))?;
        self.start(Some((servers, credentials)))
    }

    /// Makes a client that has no control plane. Its limits are its [local caps](Self::local_cap), and classes and
    /// keys make no difference to them.
    ///
    /// ```
    /// let client = fleetcap_sdk::Client::builder().local_cap("reports", 1).build_local()?;
    /// let permit = client.bulkhead("reports").try_acquire()?;
    /// assert!(client.bulkhead("reports").try_acquire().is_err());
    /// # Ok::<_, Box<dyn std::error::Error>>(())
    /// ```
    pub fn build_local(self) -> Result<Client, ConfigError> {
        self.start(None)
    }

    fn start(self, cluster: Option<(Vec<Address>, Credentials)>) -> Result<Client, ConfigError> {
        let name = self.name.unwrap_or_else(|| gethostname::gethostname().to_string_lossy().into_owned());
        if name.len() > MAX_POD_NAME_BYTES {
            return Err(error(
                "name",
                format!("it is {} bytes long; use at most {MAX_POD_NAME_BYTES}", name.len()),
            ));
        }
        check_caps("local_cap", &self.local_caps)?;
        check_caps("outage_cap", &self.outage_caps)?;
        let long_hold = self.long_hold.unwrap_or(DEFAULT_LONG_HOLD);
        if long_hold < MIN_LONG_HOLD {
            return Err(error(
                "long_hold",
                format!("{long_hold:?} is too short; use at least {MIN_LONG_HOLD:?}"),
            ));
        }
        let settings = Settings {
            cluster,
            name,
            program: self.program,
            cancel_linger: self.cancel_linger.unwrap_or(DEFAULT_CANCEL_LINGER),
            long_hold,
            caps: PodCaps { local: self.local_caps, outage: self.outage_caps },
        };
        let connection = Connection::start(settings.into()).map_err(|problem| error("thread", problem))?;
        Ok(Client::from_connection(connection))
    }
}

fn check_caps(setting: &str, caps: &BTreeMap<String, u32>) -> Result<(), ConfigError> {
    for (limit, cap) in caps {
        limit.parse::<LimitName>().map_err(|problem| error(setting, problem))?;
        if *cap > MAX_CONCURRENT {
            return Err(error(setting, format!("{cap} is too large; use 0 to {MAX_CONCURRENT}")));
        }
    }
    Ok(())
}

pub(crate) fn error(setting: &str, problem: impl fmt::Display) -> ConfigError {
    ConfigError(format!("{setting}: {problem}"))
}
