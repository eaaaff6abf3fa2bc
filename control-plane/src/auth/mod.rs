//! Who is calling, and whether they may.

mod callers;
mod quotas;
mod service_accounts;

use std::{
    future::pending,
    sync::{Arc, OnceLock},
    time::Duration,
};

use axum::http::{HeaderMap, header::AUTHORIZATION};
use base64::{Engine, prelude::BASE64_STANDARD};
use fleetcap_proto::Version;
use fleetcap_transport::{Reloading, Token};
use tokio::sync::watch;
use tonic::Status;

use callers::Digest;
pub use callers::{Caller, Callers, Principal, Role};
use quotas::{Kind, QuotaGuard, Quotas};
pub use service_accounts::ServiceAccounts;

use crate::leader::Access;

/// On a request that a node passes to the leader: the name of the caller that it came from.
pub(crate) const RELAYED: &str = "fleetcap-relayed";
const RELOAD_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) struct Guard {
    /// `None` when there is no authentication.
    callers: Option<watch::Receiver<Arc<Callers>>>,
    service_accounts: Option<Arc<ServiceAccounts>>,
    quotas: Arc<Quotas>,
}

/// The other end of one connection.
#[derive(Clone, Default)]
pub struct Visitor {
    pub certificate_names: Arc<[String]>,
    /// Taken by the first request that shows whose connection it is.
    pub(crate) quota: Arc<OnceLock<QuotaGuard>>,
}

/// What a request that was let in carries. The default is for when there is no authentication.
#[derive(Clone, Default)]
pub(crate) struct Pass {
    granted: Option<Arc<Granted>>,
    /// The oldest version that the request can be served under. A relay must pass that on.
    pub oldest_version: Version,
}

struct Granted {
    caller: Arc<Caller>,
    proof: Proof,
    callers: watch::Receiver<Arc<Callers>>,
    quota: QuotaGuard,
}

struct Proof {
    token: Option<Digest>,
    /// Whose the token was when it was shown. A stream outlasts it, so that it does not depend on the API server.
    service_account: Option<String>,
    certificate_names: Arc<[String]>,
    relayed_for: Option<String>,
}

impl Guard {
    /// The task that reloads the callers ends with the guard.
    pub fn start(
        source: Option<Arc<Reloading<Callers>>>,
        service_accounts: Option<Arc<ServiceAccounts>>,
    ) -> Self {
        let follow = |source: Arc<Reloading<Callers>>| {
            let (current, callers) = watch::channel(source.get());
            tokio::spawn(async move {
                while !current.is_closed() {
                    tokio::time::sleep(RELOAD_INTERVAL).await;
                    let source = source.clone();
                    let Ok(new) = tokio::task::spawn_blocking(move || source.get()).await else { return };
                    if current.send_if_modified(|old| std::mem::replace(old, new.clone()) != new) {
                        tracing::info!(callers = new.0.len(), "reloaded the callers");
                    }
                }
            });
            callers
        };
        Self { callers: source.map(follow), service_accounts, quotas: Arc::default() }
    }

    pub fn is_on(&self) -> bool {
        self.callers.is_some()
    }

    pub fn callers(&self) -> Option<Arc<Callers>> {
        self.callers.as_ref().map(|callers| callers.borrow().clone())
    }

    /// What this node shows to the others, if peers are known by a token.
    pub fn peer_token(&self) -> impl Fn() -> Result<Option<Token>, String> + use<> {
        let callers = self.callers.clone();
        move || {
            Ok(callers.as_ref().and_then(|callers| callers.borrow().peers().find_map(Principal::first_token)))
        }
    }

    pub fn admit(&self, headers: &HeaderMap, visitor: &Visitor, roles: &[Role]) -> Result<Pass, Status> {
        let Some(mut callers) = self.callers.clone() else { return Ok(Pass::default()) };
        let known = callers.borrow_and_update().clone();
        let token = headers.get(AUTHORIZATION).map(|value| token_in(value.to_str().unwrap_or_default()));
        let digest = token.as_deref().map(Digest::of);
        let is_listed = || digest.as_ref().is_some_and(|digest| known.by_token(digest).is_some());
        let service_account = match (&token, &self.service_accounts) {
            (Some(token), Some(accounts)) if !is_listed() => accounts.verify(token)?,
            _ => None,
        };
        let proof = Proof {
            token: digest,
            service_account,
            certificate_names: visitor.certificate_names.clone(),
            relayed_for: headers.get(RELAYED).map(|name| name.to_str().unwrap_or_default().into()),
        };
        let (connected, caller) = proof.check(&known)?;
        if visitor.quota.get().is_none() {
            let _ = visitor.quota.set(self.quotas.take(&connected, Kind::Connection)?);
        }
        if !roles.contains(&caller.role) {
            let (name, role) = (&caller.access.caller, caller.role);
            return Err(Status::permission_denied(format!(
                "caller \"{name}\" has the role {role}, and this needs {}",
                roles[0]
            )));
        }
        let quota = self.quotas.take(&caller, Kind::Stream)?;
        Ok(Pass { granted: Some(Arc::new(Granted { caller, proof, callers, quota })), ..Pass::default() })
    }
}

impl Proof {
    /// Who is connected, and whom the request is from.
    fn check(&self, callers: &Callers) -> Result<(Arc<Caller>, Arc<Caller>), Status> {
        let connected = match (&self.service_account, &self.token) {
            (Some(account), _) => callers.by_service_account(account).ok_or_else(|| {
                format!("no caller has the service account {account:?}; add it to the callers")
            }),
            (None, Some(token)) => callers.by_token(token).ok_or_else(|| "the token is not known".into()),
            (None, None) if self.certificate_names.is_empty() => {
                Err("show a bearer token or a client certificate; see FLEETCAP_TOKEN".into())
            }
            (None, None) => callers
                .by_certificate(&self.certificate_names)
                .ok_or_else(|| "no caller has a name in that certificate".into()),
        };
        let connected = connected.map_err(Status::unauthenticated)?;
        let caller = match &self.relayed_for {
            None => connected,
            Some(_) if connected.role != Role::Peer => {
                return Err(Status::permission_denied("only a peer may relay a call"));
            }
            Some(name) => callers
                .by_name(name)
                .ok_or_else(|| Status::unauthenticated("the leader does not know this caller"))?,
        };
        Ok((connected.clone(), caller.clone()))
    }
}

impl Pass {
    pub fn access(&self) -> Arc<Access> {
        self.granted.as_ref().map(|granted| granted.caller.access.clone()).unwrap_or_default()
    }

    pub async fn pace(&self, cost: Duration) {
        if let Some(granted) = &self.granted {
            granted.quota.pace(cost).await;
        }
    }

    /// Completes once the same credentials would no longer give the same rights. A stream must end then.
    pub async fn revoked(&self) -> Status {
        let Some(Granted { caller, proof, callers, .. }) = self.granted.as_deref() else {
            return pending().await;
        };
        let is_stale = |known: &Arc<Callers>| !proof.check(known).is_ok_and(|(_, now)| now == *caller);
        let _ = callers.clone().wait_for(is_stale).await;
        Status::unavailable("the caller's credentials or rights have changed; call again")
    }
}

/// A browser can only be asked for a password, so that is taken as the token.
fn token_in(authorization: &str) -> Vec<u8> {
    match authorization.split_once(' ') {
        Some((scheme, token)) if scheme.eq_ignore_ascii_case("bearer") => token.trim().into(),
        Some((scheme, pair)) if scheme.eq_ignore_ascii_case("basic") => {
            let pair = BASE64_STANDARD.decode(pair.trim()).unwrap_or_default();
            pair.splitn(2, |byte| *byte == b':').nth(1).unwrap_or_default().into()
        }
        _ => Vec::new(),
    }
}
