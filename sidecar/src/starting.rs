//! Decides when a sidecar that is starting becomes ready.
//!
//! While the control plane says no, it does not, so that a rollout of pods that could make no call halts.

use std::time::Duration;

use fleetcap_sdk::{Bulkhead, Client};
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};

use crate::admin::Phase;

/// With no answer by then it is ready, so that an outage of the control plane keeps no application from starting.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

enum Answer {
    Leased,
    Refused(String),
    None,
}

pub async fn until_ready(client: &Client, bulkheads: &[Bulkhead], phase: &watch::Sender<Phase>) {
    let began = Instant::now();
    loop {
        match answer(client, bulkheads).await {
            Answer::Leased => return,
            Answer::Refused(cause) => {
                let refused = Phase::Refused(cause.clone());
                if phase.send_replace(refused.clone()) != refused {
                    tracing::error!(cause, "not ready until the control plane gives this pod its leases");
                }
            }
            Answer::None if began.elapsed() < ANSWER_TIMEOUT => {}
            Answer::None => {
                return tracing::warn!(
                    "ready without a lease; until there is one, only an outage cap admits calls"
                );
            }
        }
        sleep(POLL_INTERVAL).await;
    }
}

/// The worst that any route has had.
async fn answer(client: &Client, bulkheads: &[Bulkhead]) -> Answer {
    let mut worst = Answer::Leased;
    for bulkhead in bulkheads {
        match (timeout(Duration::ZERO, bulkhead.wait_for_lease()).await, client.objection()) {
            (Ok(Ok(())), _) => {}
            (_, Some(objection)) => return Answer::Refused(objection),
            (Ok(Err(refusal)), None) => return Answer::Refused(refusal.to_string()),
            (Err(_), None) => worst = Answer::None,
        }
    }
    worst
}
