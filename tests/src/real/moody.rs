//! An HTTP vendor that pushes back, slows down and counts for itself, and pods that call it through the SDK's layer.

use std::{sync::Arc, time::Duration};

use axum::{
    Router,
    extract::{Path, State},
    response::{IntoResponse, Response},
    routing::any,
};
use fleetcap_sdk::{Bulkhead, layer::HttpLayer};
use http::StatusCode;
use parking_lot::{Mutex, MutexGuard};
use tokio::{
    task::JoinSet,
    time::{Instant, sleep, sleep_until},
};
use tower::{Layer, ServiceExt};

use super::web::{WebServer, get, read_body, web_client};
use crate::arrivals::exponential;

/// A call to `/ms/N` takes so long, and is finished even if its caller has gone.
pub struct MoodyVendor {
    pub server: WebServer,
    mood: Arc<Mutex<Mood>>,
}

#[derive(Default)]
pub struct Mood {
    /// A call that finds so many at work gets 429.
    pub real_cap: Option<u32>,
    /// This part of all calls gets 503.
    pub flakiness: f64,
    /// The next call gets 429 with this `Retry-After`.
    pub retry_after: Option<String>,
    /// Calls take so many times longer than they ask for.
    pub slowdown: Option<u32>,

    pub at_work: u32,
    pub peak: u32,
    pub taken: u64,
    pub turned_away: u64,
    pub arrivals: Vec<Instant>,
    pub asked_to_wait_at: Option<Instant>,
}

/// Poisson calls of exponential length, spread over some pods. They end when it is dropped.
pub struct Traffic {
    plan: Arc<Mutex<Plan>>,
    _calling: JoinSet<()>,
}

pub struct Plan {
    /// `/ms/N` is added to it.
    pub url: String,
    pub erlangs: f64,
    pub mean: Duration,
    /// How many answers have had each of 429 and 503 from the vendor, and how many 200.
    pub turned_away: u64,
    pub answered: u64,
}

impl MoodyVendor {
    pub async fn start() -> Self {
        let mood = Arc::<Mutex<Mood>>::default();
        let routes = Router::new().route("/ms/{millis}", any(answer)).with_state(mood.clone());
        Self { server: WebServer::start(routes).await, mood }
    }

    pub fn mood(&self) -> MutexGuard<'_, Mood> {
        self.mood.lock()
    }
}

async fn answer(State(shared): State<Arc<Mutex<Mood>>>, Path(millis): Path<u64>) -> Response {
    let length = match shared.lock().take_call() {
        Ok(slowdown) => Duration::from_millis(millis) * slowdown,
        Err(refusal) => return *refusal,
    };
    let work = async move {
        sleep(length).await;
        shared.lock().at_work -= 1;
    };
    tokio::spawn(work).await.map_err(drop).into_response()
}

impl Mood {
    /// Gives the slowdown.
    fn take_call(&mut self) -> Result<u32, Box<Response>> {
        self.arrivals.push(Instant::now());
        let refusal = match self.retry_after.take() {
            Some(wait) => {
                self.asked_to_wait_at = Some(Instant::now());
                (StatusCode::TOO_MANY_REQUESTS, [("retry-after", wait)]).into_response()
            }
            None if self.real_cap.is_some_and(|cap| self.at_work >= cap) => {
                StatusCode::TOO_MANY_REQUESTS.into_response()
            }
            None if fastrand::f64() < self.flakiness => StatusCode::SERVICE_UNAVAILABLE.into_response(),
            None => {
                self.at_work += 1;
                self.taken += 1;
                self.peak = self.peak.max(self.at_work);
                return Ok(self.slowdown.unwrap_or(1));
            }
        };
        self.turned_away += 1;
        Err(refusal.into())
    }
}

impl Traffic {
    pub fn start(pods: Vec<Bulkhead>, url: String, erlangs: f64, mean: Duration) -> Self {
        let plan = Arc::new(Mutex::new(Plan { url, erlangs, mean, turned_away: 0, answered: 0 }));
        let mut calling = JoinSet::new();
        calling.spawn(make_calls(pods, plan.clone()));
        Self { plan, _calling: calling }
    }

    pub fn plan(&self) -> MutexGuard<'_, Plan> {
        self.plan.lock()
    }
}

async fn make_calls(pods: Vec<Bulkhead>, plan: Arc<Mutex<Plan>>) {
    let services: Vec<_> = pods.into_iter().map(|pod| HttpLayer::new(pod).layer(web_client())).collect();
    let (mut random, mut at, mut calls) = (fastrand::Rng::with_seed(1), Instant::now(), JoinSet::new());
    loop {
        let (url, gap) = {
            let Plan { url, erlangs, mean, .. } = &*plan.lock();
            let length = exponential(&mut random, *mean);
            (format!("{url}/ms/{}", length.as_millis()), exponential(&mut random, mean.div_f64(*erlangs)))
        };
        let (service, plan) = (random.choice(&services).unwrap().clone(), plan.clone());
        calls.spawn(async move {
            let Ok(response) = service.oneshot(get(&url)).await else { return };
            let (status, is_ours) =
                (response.status().as_u16(), response.headers().contains_key("fleetcap-rejected"));
            read_body(response).await;
            let mut plan = plan.lock();
            plan.answered += u64::from(status == 200);
            plan.turned_away += u64::from(matches!(status, 429 | 503) && !is_ours);
        });
        while calls.try_join_next().is_some() {}
        at += gap;
        sleep_until(at).await;
    }
}
