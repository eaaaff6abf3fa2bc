//! The callers that a node knows.

use std::{fmt, str::FromStr, sync::Arc};

use fleetcap_transport::Token;
use ring::digest::{SHA256, digest};
use subtle::ConstantTimeEq;

use crate::leader::Access;

#[derive(PartialEq)]
pub struct Callers(pub Vec<Principal>);

/// A caller, and what it is known by.
#[derive(PartialEq)]
pub struct Principal {
    caller: Arc<Caller>,
    tokens: Vec<(Token, Digest)>,
    certificate_names: Vec<String>,
    /// Each is `NAMESPACE/NAME` or `NAMESPACE/*`.
    service_accounts: Vec<String>,
}

#[derive(PartialEq)]
pub struct Caller {
    pub role: Role,
    pub access: Arc<Access>,
    /// To each node.
    pub max_connections: usize,
    /// Requests and streams that are open at once on each node. The leader counts those that are relayed too.
    pub max_streams: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Admin,
    Viewer,
    Agent,
    Peer,
}

/// Digests are all of one length, so comparing them gives away nothing of a token, not even its length.
#[derive(PartialEq)]
pub(super) struct Digest(Vec<u8>);

impl Digest {
    pub fn of(token: &[u8]) -> Self {
        Self(digest(&SHA256, token).as_ref().into())
    }
}

impl Principal {
    pub fn new(
        caller: Caller,
        tokens: Vec<Token>,
        certificate_names: Vec<String>,
        service_accounts: Vec<String>,
    ) -> Self {
        let tokens = tokens.into_iter().map(|token| (token.clone(), Digest::of(token.as_bytes()))).collect();
        Self { caller: Arc::new(caller), tokens, certificate_names, service_accounts }
    }

    /// Why the two could be taken for each other, if they could.
    pub fn clash_with(&self, other: &Self) -> Option<&'static str> {
        match () {
            () if self.caller.access.caller == other.caller.access.caller => Some("name"),
            () if self.tokens.iter().any(|token| other.tokens.contains(token)) => Some("token"),
            () if self.certificate_names.iter().any(|name| other.certificate_names.contains(name)) => {
                Some("certificate name")
            }
            () if self.service_accounts.iter().any(|name| other.service_accounts.contains(name)) => {
                Some("service account")
            }
            () => None,
        }
    }

    pub(super) fn first_token(&self) -> Option<Token> {
        self.tokens.first().map(|(token, _)| token.clone())
    }
}

impl Callers {
    pub fn peers(&self) -> impl Iterator<Item = &Principal> {
        self.0.iter().filter(|principal| principal.caller.role == Role::Peer)
    }

    pub fn token_count(&self) -> usize {
        self.0.iter().map(|principal| principal.tokens.len()).sum()
    }

    pub fn has_service_accounts(&self) -> bool {
        self.0.iter().any(|principal| !principal.service_accounts.is_empty())
    }

    /// Every token is compared, in constant time, whether or not one has matched.
    pub(super) fn by_token(&self, shown: &Digest) -> Option<&Arc<Caller>> {
        let known = self
            .0
            .iter()
            .flat_map(|principal| principal.tokens.iter().map(move |(_, digest)| (principal, digest)));
        known.fold(
            None,
            |found, (principal, digest)| {
                if digest.0.ct_eq(&shown.0).into() { Some(&principal.caller) } else { found }
            },
        )
    }

    /// The first in the file, if the certificate has the names of several.
    pub(super) fn by_certificate(&self, names: &[String]) -> Option<&Arc<Caller>> {
        let found = self
            .0
            .iter()
            .find(|principal| principal.certificate_names.iter().any(|name| names.contains(name)));
        found.map(|principal| &principal.caller)
    }

    /// One that names the account comes before one that names its whole namespace.
    pub(super) fn by_service_account(&self, account: &str) -> Option<&Arc<Caller>> {
        let with = |name: &str| self.0.iter().find(|it| it.service_accounts.iter().any(|its| its == name));
        let found = with(account).or_else(|| with(&format!("{}/*", account.split_once('/')?.0)));
        found.map(|principal| &principal.caller)
    }

    pub(super) fn by_name(&self, name: &str) -> Option<&Arc<Caller>> {
        self.0.iter().map(|principal| &principal.caller).find(|caller| *caller.access.caller == *name)
    }
}

impl FromStr for Role {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut roles = [Self::Admin, Self::Viewer, Self::Agent, Self::Peer].into_iter();
        roles.find(|role| role.to_string() == text).ok_or("use admin, viewer, agent or peer")
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}
