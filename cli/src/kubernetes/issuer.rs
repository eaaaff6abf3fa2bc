//! Keeps up with the keys that sign service-account tokens.

use std::{sync::Arc, time::Duration};

use anyhow::Context;
use fleetcap_control_plane::auth::ServiceAccounts;
use tokio::time::{sleep, timeout};

use super::Api;

const INTERVAL: Duration = Duration::from_secs(300);
/// Anyone can show a token with an unknown key, and so ask for a refresh.
const SHORTEST_INTERVAL: Duration = Duration::from_secs(2);

pub fn follow_issuer(api: Api, audience: String) -> Arc<ServiceAccounts> {
    let accounts = Arc::new(ServiceAccounts::new(audience));
    tokio::spawn(follow(api, accounts.clone()));
    accounts
}

async fn follow(api: Api, accounts: Arc<ServiceAccounts>) {
    let mut last_problem = None;
    loop {
        let problem = refresh(&api, &accounts).await.err().map(|problem| format!("{problem:#}"));
        if let Some(cause) = problem.as_ref().filter(|_| problem != last_problem) {
            tracing::warn!(
                cause,
                "cannot get the service accounts' keys; carrying on with any that were got before"
            );
        }
        sleep(SHORTEST_INTERVAL).await;
        if problem.is_none() {
            let _ = timeout(INTERVAL, accounts.unknown_key()).await;
        }
        last_problem = problem;
    }
}

/// The configuration's own link to the keys may lead out of the cluster, so it is not followed.
async fn refresh(api: &Api, accounts: &ServiceAccounts) -> anyhow::Result<()> {
    let (configuration, keys) =
        tokio::try_join!(api.get("/.well-known/openid-configuration"), api.get("/openid/v1/jwks"))?;
    let (configuration, keys) = configuration
        .zip(keys)
        .context("the API server publishes none; its --service-account-issuer must be an https URL")?;
    accounts.trust(&configuration, &keys).map_err(anyhow::Error::msg)
}
