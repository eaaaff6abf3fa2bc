//! Offers prepared calls to a real limiter in real time, and makes the admitted ones at the vendor.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use fleetcap_tests::real::{Caller, Vendor};
use tokio::time::{Instant, sleep_until};

use crate::limiters::Limiter;

#[derive(Clone, Copy)]
pub struct Admitted {
    pub waited: Duration,
    pub local: bool,
}

/// Each call is when to make it, its length and its limiter. An outcome is `None` if the call was refused.
pub async fn replay(
    calls: impl Iterator<Item = (Duration, Duration, impl Limiter)>,
    vendor: &Vendor,
) -> Vec<Option<Admitted>> {
    let (began, mut running, mut outcomes) = (Instant::now(), Vec::new(), Vec::new());
    let (idle_callers, vendor) = (Arc::new(Mutex::new(Vec::new())), vendor.address());
    for (at, length, limiter) in calls {
        if began.elapsed() < at {
            sleep_until(began + at).await;
        }
        let idle_callers = idle_callers.clone();
        running.push(tokio::spawn(async move {
            let asked = Instant::now();
            let (permit, local) = limiter.acquire().await?;
            let waited = asked.elapsed();
            let mut caller =
                idle_callers.lock().unwrap().pop().unwrap_or_else(|| Caller::new(vendor, "replay"));
            caller.call_costing(length, limiter.cost()).await.unwrap();
            idle_callers.lock().unwrap().push(caller);
            limiter.release(permit).await;
            Some(Admitted { waited, local })
        }));
    }
    for call in running {
        outcomes.push(call.await.unwrap());
    }
    outcomes
}
