//! Offers prepared calls to a real limiter in real time, and makes the admitted ones at the vendor.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use fleetcap_tests::{
    arrivals::Call,
    real::{Caller, Vendor},
};
use tokio::{
    task::JoinSet,
    time::{Instant, sleep_until},
};

use crate::limiters::Limiter;

pub struct Outcome {
    pub call: Call,
    /// `None` if it was refused.
    pub admitted: Option<Admitted>,
}

#[derive(Clone, Copy)]
pub struct Admitted {
    pub waited: Duration,
    pub local: bool,
}

pub async fn replay(calls: &[Call], pods: &[impl Limiter], vendor: &Vendor) -> Vec<Outcome> {
    let (began, mut running) = (Instant::now(), JoinSet::new());
    let (idle_callers, vendor) = (Arc::new(Mutex::new(Vec::new())), vendor.address());
    for &call in calls {
        if began.elapsed() < call.at {
            sleep_until(began + call.at).await;
        }
        let (limiter, idle_callers) = (pods[call.pod].clone(), idle_callers.clone());
        running.spawn(async move {
            let asked = Instant::now();
            let Some((permit, local)) = limiter.acquire().await else {
                return Outcome { call, admitted: None };
            };
            let waited = asked.elapsed();
            let mut caller =
                idle_callers.lock().unwrap().pop().unwrap_or_else(|| Caller::new(vendor, "replay"));
            caller.call(call.length).await.unwrap();
            idle_callers.lock().unwrap().push(caller);
            limiter.release(permit).await;
            Outcome { call, admitted: Some(Admitted { waited, local }) }
        });
    }
    running.join_all().await
}
