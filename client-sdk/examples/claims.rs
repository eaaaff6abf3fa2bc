//! A claims service whose fraud vendor has slowed to 10 s a call, with one shared pool and then with bulkheads.
//!
//! `cargo run -p fleetcap-sdk --example claims` needs no cluster. To use one, create the four limits in `CAPS` and
//! set `FLEETCAP_SERVER`.

use std::{
    error::Error,
    io,
    net::SocketAddr,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU32, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use fleetcap_sdk::{Bulkhead, Client, RunError};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    task::JoinSet,
    time::sleep,
};

const CAPS: [(&str, u32); 4] = [("policy", 100), ("documents", 40), ("fraud", 20), ("bulk-import", 4)];
const SHARED_POOL: u32 = 10;
const POLICY_USERS: usize = 5;
const FRAUD_USERS: usize = 30;
const IMPORTERS: usize = 12;
const MAX_WAIT: Duration = Duration::from_secs(1);

/// The service's way to each dependency.
#[derive(Clone)]
struct Bulkheads {
    policy: Bulkhead,
    documents: Bulkhead,
    fraud: Bulkhead,
    bulk_import: Bulkhead,
}

#[derive(Clone)]
struct Claims {
    bulkheads: Bulkheads,
    policy: Dependency,
    documents: Dependency,
    fraud: Dependency,
}

impl Claims {
    async fn look_up_policy(&self) -> Result<io::Result<()>, RunError> {
        self.bulkheads.policy.run(|| self.policy.call()).await
    }

    /// Says whether the claim was scored. One that was not goes to manual review.
    async fn screen(&self) -> bool {
        matches!(self.bulkheads.fraud.run(|| self.fraud.call()).await, Ok(Ok(())))
    }

    async fn import(&self) -> bool {
        let store = || self.bulkheads.documents.run(|| self.documents.call());
        matches!(self.bulkheads.bulk_import.run(store).await, Ok(Ok(Ok(()))))
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let client = match std::env::var_os("FLEETCAP_SERVER") {
        Some(_) => Client::from_env()?,
        None => CAPS
            .iter()
            .fold(Client::builder(), |builder, (name, cap)| builder.local_cap(*name, *cap))
            .build_local()?,
    };
    let separate = Bulkheads {
        policy: client.bulkhead("policy").with_queue(25, MAX_WAIT),
        documents: client.bulkhead("documents").with_queue(10, MAX_WAIT),
        fraud: client.bulkhead("fraud"),
        bulk_import: client.bulkhead("bulk-import").with_queue(IMPORTERS, MAX_WAIT),
    };
    for bulkhead in [&separate.policy, &separate.documents, &separate.fraud, &separate.bulk_import] {
        bulkhead.wait_for_lease().await?;
    }
    // As a connection pool does, it makes everyone wait in one line.
    let pool = Client::builder().local_cap("pool", SHARED_POOL).build_local()?.bulkhead("pool");
    let pool = pool.with_queue(100, Duration::from_secs(30));
    let shared = Bulkheads { policy: pool.clone(), documents: pool.clone(), fraud: pool, ..separate.clone() };

    println!(
        "{:24} {:>12} {:>10} {:>14} {:>14} {:>11}",
        "", "policy calls", "their p95", "peak at fraud", "manual review", "peak import"
    );
    let unloaded = run("policy alone", separate.clone(), false).await?;
    let starved = run("one shared pool of 10", shared, true).await?;
    let protected = run("a bulkhead for each", separate, true).await?;
    let ratio = |p95: Duration| p95.as_secs_f64() / unloaded.as_secs_f64();
    println!(
        "\nPolicy's p95 against unloaded: {:.0}× with one pool, {:.2}× with bulkheads.",
        ratio(starved),
        ratio(protected)
    );
    client.shutdown().await;
    Ok(())
}

/// Prints one row, and gives the p95 of the policy calls.
async fn run(title: &str, bulkheads: Bulkheads, loaded: bool) -> Result<Duration, Box<dyn Error>> {
    let (policy, documents) = (Dependency::start(50).await?, Dependency::start(100).await?);
    let claims = Claims { bulkheads, policy, documents, fraud: Dependency::start(10_000).await? };
    let (mut users, reviews) = (JoinSet::new(), Arc::new(AtomicU32::new(0)));
    for user in (0..FRAUD_USERS + IMPORTERS).filter(|_| loaded) {
        let (claims, reviews) = (claims.clone(), reviews.clone());
        users.spawn(async move {
            loop {
                let done = if user < FRAUD_USERS { claims.screen().await } else { claims.import().await };
                reviews.fetch_add((!done && user < FRAUD_USERS).into(), SeqCst);
                sleep(Duration::from_millis(if done { 1 } else { 500 })).await;
            }
        });
    }
    sleep(Duration::from_millis(200)).await;

    // A call that has yet to be answered counts with the time that it has taken so far.
    let calls = Arc::new(Mutex::new(Vec::<(Instant, Option<Duration>)>::new()));
    for _ in 0..POLICY_USERS {
        let (claims, calls) = (claims.clone(), calls.clone());
        users.spawn(async move {
            loop {
                let number = {
                    let mut calls = calls.lock().unwrap();
                    calls.push((Instant::now(), None));
                    calls.len() - 1
                };
                while !matches!(claims.look_up_policy().await, Ok(Ok(()))) {
                    sleep(Duration::from_millis(100)).await;
                }
                let call = &mut calls.lock().unwrap()[number];
                call.1 = Some(call.0.elapsed());
            }
        });
    }
    sleep(Duration::from_secs(if loaded { 11 } else { 3 })).await;
    users.shutdown().await;

    let calls = calls.lock().unwrap();
    let answered = calls.iter().filter(|(_, took)| took.is_some()).count();
    let mut times: Vec<_> = calls.iter().map(|(began, took)| took.unwrap_or(began.elapsed())).collect();
    times.sort();
    let (p95, reviews) = (times[(times.len() - 1) * 95 / 100], reviews.load(SeqCst));
    let [fraud, import] = [&claims.fraud, &claims.documents].map(|dependency| dependency.peak.load(SeqCst));
    println!("{title:24} {answered:12} {p95:10.1?} {fraud:14} {reviews:14} {import:11}");
    if fraud > 20 || import > 4 { Err("a dependency saw more than its cap".into()) } else { Ok(p95) }
}

/// A server that takes a fixed time over each call, and counts them for itself.
#[derive(Clone)]
struct Dependency {
    address: SocketAddr,
    peak: Arc<AtomicU32>,
}

impl Dependency {
    async fn start(millis: u64) -> io::Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let dependency = Self { address: listener.local_addr()?, peak: Arc::default() };
        let (peak, in_flight) = (dependency.peak.clone(), Arc::new(AtomicU32::new(0)));
        tokio::spawn(async move {
            while let Ok((mut socket, _)) = listener.accept().await {
                let in_flight = in_flight.clone();
                peak.fetch_max(in_flight.fetch_add(1, SeqCst) + 1, SeqCst);
                tokio::spawn(async move {
                    sleep(Duration::from_millis(millis)).await;
                    in_flight.fetch_sub(1, SeqCst);
                    socket.write_u8(1).await
                });
            }
        });
        Ok(dependency)
    }

    async fn call(&self) -> io::Result<()> {
        TcpStream::connect(self.address).await?.read_u8().await.map(drop)
    }
}
