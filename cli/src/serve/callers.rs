//! The file that says who may call a node.

use std::{
    collections::BTreeSet,
    num::NonZero,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Error, anyhow, bail, ensure};
use fleetcap_control_plane::{
    auth::{Caller, Callers, Principal, Role},
    leader::Access,
};
use fleetcap_proto::LimitName;
use fleetcap_transport::Token;
use serde_saphyr::Spanned;

use crate::yaml::{self, parsed};

const MAX_CALLERS: usize = 1_000;
/// Each is a fifth or a quarter of what a cluster can take.
const DEFAULT_MAX_CONNECTIONS: usize = 10_000;
const DEFAULT_MAX_STREAMS: usize = 10_000;
const DEFAULT_MAX_LEASES: usize = 50_000;
const DEFAULT_MAX_KEYS: usize = 100_000;

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    callers: Vec<Spanned<Entry>>,
}

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    #[serde(default, deserialize_with = "parsed")]
    name: Option<LimitName>,
    #[serde(default, deserialize_with = "parsed")]
    role: Option<Role>,
    #[serde(default, alias = "token-file", alias = "tokenFile")]
    token_file: Option<PathBuf>,
    #[serde(default, alias = "token-env", alias = "tokenEnv")]
    token_env: Option<String>,
    #[serde(default, alias = "certificate-names", alias = "certificateNames")]
    certificate_names: Vec<String>,
    #[serde(default, alias = "service-accounts", alias = "serviceAccounts")]
    service_accounts: Vec<String>,
    /// A key that is there with nothing after it confines the caller to nothing, and does not free it.
    #[serde(default, deserialize_with = "listed")]
    limits: Option<BTreeSet<String>>,
    #[serde(default, deserialize_with = "listed")]
    classes: Option<BTreeSet<String>>,
    #[serde(default, deserialize_with = "parsed", alias = "max-connections", alias = "maxConnections")]
    max_connections: Option<NonZero<usize>>,
    #[serde(default, deserialize_with = "parsed", alias = "max-streams", alias = "maxStreams")]
    max_streams: Option<NonZero<usize>>,
    #[serde(default, deserialize_with = "parsed", alias = "max-leases", alias = "maxLeases")]
    max_leases: Option<usize>,
    #[serde(default, deserialize_with = "parsed", alias = "max-keys", alias = "maxKeys")]
    max_keys: Option<usize>,
}

/// Several files are read as one list.
pub fn read(paths: &[PathBuf]) -> anyhow::Result<Callers> {
    let mut principals = Vec::new();
    paths.iter().try_for_each(|path| read_into(&mut principals, path))?;
    Ok(Callers(principals))
}

fn read_into(principals: &mut Vec<Principal>, path: &Path) -> anyhow::Result<()> {
    let File { callers } = yaml::read(path)?;
    ensure!(
        (1..=MAX_CALLERS).contains(&callers.len()),
        "{}: callers: give 1 to {MAX_CALLERS}",
        path.display()
    );
    for (index, entry) in callers.into_iter().enumerate() {
        let place = format!("{}: callers[{index}]", yaml::place_of(path, &entry));
        let principal = entry.value.check(path.parent().unwrap_or(path)).context(place.clone())?;
        if let Some(shared) = principals.iter().find_map(|earlier| earlier.clash_with(&principal)) {
            bail!("{place}: an earlier caller has the same {shared}");
        }
        principals.push(principal);
    }
    Ok(())
}

impl Entry {
    fn check(self, dir: &Path) -> anyhow::Result<Principal> {
        let (name, role) =
            (self.name.context("name: it is required")?, self.role.context("role: it is required")?);
        let mut tokens = Vec::new();
        if let Some(file) = self.token_file {
            tokens.extend(Token::all_in(&dir.join(file)).map_err(Error::msg).context("token_file")?);
        }
        if let Some(variable) = self.token_env {
            // It is not repeated, in case it is the token itself.
            let token =
                std::env::var(variable).map_err(|_| anyhow!("token_env: no variable of that name is set"))?;
            tokens.push(token.parse().map_err(Error::msg).context("token_env")?);
        }
        ensure!(
            !tokens.is_empty() || !self.certificate_names.is_empty() || !self.service_accounts.is_empty(),
            "give token_file, token_env, certificate_names or service_accounts"
        );
        for account in &self.service_accounts {
            let remedy = "use NAMESPACE/NAME, or NAMESPACE/* for all of a namespace's";
            ensure!(is_service_account(account), "service_accounts: {account:?} is not allowed; {remedy}");
        }
        for (key, names) in [("limits", &self.limits), ("classes", &self.classes)] {
            ensure!(role == Role::Agent || names.is_none(), "{key}: only an agent can be confined");
            for name in names.iter().flatten().filter(|name| key == "limits" || !name.is_empty()) {
                name.parse::<LimitName>().context(key)?;
            }
        }
        let access = Access {
            caller: name.as_str().into(),
            limits: self.limits,
            classes: self.classes,
            max_leases: self.max_leases.unwrap_or(DEFAULT_MAX_LEASES),
            max_keys: self.max_keys.unwrap_or(DEFAULT_MAX_KEYS),
        };
        let caller = Caller {
            role,
            access: Arc::new(access),
            max_connections: self.max_connections.map_or(DEFAULT_MAX_CONNECTIONS, NonZero::get),
            max_streams: self.max_streams.map_or(DEFAULT_MAX_STREAMS, NonZero::get),
        };
        Ok(Principal::new(caller, tokens, self.certificate_names, self.service_accounts))
    }
}

fn is_service_account(text: &str) -> bool {
    let is_name = |name: &str| {
        !name.is_empty() && name.bytes().all(|it| matches!(it, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'.'))
    };
    text.split_once('/').is_some_and(|(namespace, name)| is_name(namespace) && (name == "*" || is_name(name)))
}

fn listed<'de, D: serde::Deserializer<'de>>(yaml: D) -> Result<Option<BTreeSet<String>>, D::Error> {
    <Option<_> as serde::Deserialize>::deserialize(yaml).map(|names| Some(names.unwrap_or_default()))
}
