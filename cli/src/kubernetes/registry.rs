//! Tells a node which pods should be members, and where they are.

use std::{
    collections::BTreeMap,
    io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::{Duration, Instant},
};

use fleetcap_control_plane::{
    founding::Peer,
    registry::{Error, Registry},
};
use fleetcap_transport::{Address, Lookup};
use http::StatusCode;
use parking_lot::Mutex;

use super::{Release, api};

const GRPC_PORT: u16 = 7400;
/// A node that is starting or stopping waits this long for an API server that is down.
const API_TIMEOUT: Duration = Duration::from_secs(2);
/// A node dials a peer that is down many times a second.
const LOCATION_LIFETIME: Duration = Duration::from_millis(500);
const LOCATION_TIMEOUT: Duration = Duration::from_millis(500);
/// How long DNS is asked instead, once the API server has failed to answer.
const FAILURE_LIFETIME: Duration = Duration::from_secs(5);

pub struct PodRegistry {
    release: Release,
    locator: Arc<Locator>,
}

struct Locator {
    release: Release,
    /// By ordinal, with when each is out of date.
    known: Mutex<BTreeMap<usize, (Location, Instant)>>,
}

#[derive(Clone, Copy)]
enum Location {
    At(IpAddr),
    Nowhere,
    Unknown,
}

impl PodRegistry {
    pub fn new(release: Release) -> Self {
        let with = |timeout| Release { api: release.api.with_timeout(timeout), ..release.clone() };
        Self {
            release: with(API_TIMEOUT),
            locator: Arc::new(Locator { release: with(LOCATION_TIMEOUT), known: Mutex::default() }),
        }
    }
}

#[tonic::async_trait]
impl Registry for PodRegistry {
    async fn nodes(&self) -> Result<Vec<Peer>, Error> {
        let release = &self.release;
        // An uninstall takes the pod's rights away too.
        let failure = |error: api::Error| match error.status {
            Some(StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) => Error::Refused(error.to_string()),
            _ => Error::NoAnswer(error.to_string()),
        };
        let (set, record) = tokio::try_join!(release.stateful_set(), release.record()).map_err(failure)?;
        let peer = |ordinal| {
            let node_id = release.pod_name(ordinal);
            let address = format!("{node_id}.{}:{GRPC_PORT}", release.peers_domain()).parse();
            address
                .map(|address| Peer { node_id, address })
                .map_err(|problem| Error::NoAnswer(problem.to_string()))
        };
        match set.map_or(0, |set| set.members(&record)) {
            0 => Err(Error::Refused(format!("the StatefulSet {} is gone, or has no replicas", release.name))),
            members => (0..members).map(peer).collect(),
        }
    }

    fn could_list(&self, node_id: &str) -> bool {
        self.release.ordinal_of(node_id).is_some()
    }

    async fn record(&self, cluster_id: u64) -> Result<(), Error> {
        let (release, id) = (&self.release, format!("{cluster_id:016x}"));
        let no_answer = |error: api::Error| Error::NoAnswer(error.to_string());
        let recorded = match release.record().await.map_err(no_answer)?.cluster_id {
            Some(recorded) => recorded,
            None => match release.record_cluster(&id).await {
                Err(error) if error.status == Some(StatusCode::CONFLICT) => {
                    release.record().await.map_err(no_answer)?.cluster_id.unwrap_or_default()
                }
                outcome => return outcome.map_err(no_answer),
            },
        };
        if recorded == id {
            return Ok(());
        }
        Err(Error::Refused(format!(
            "the ConfigMap {} records the cluster {recorded}, and this volume is not from that one. Two clusters would \
             each grant the whole cap. If that cluster is running, delete this pod's claim. If it is gone for good, \
             delete the ConfigMap",
            release.record_name()
        )))
    }

    fn lookup(&self) -> Lookup {
        let locator = self.locator.clone();
        Lookup::new(move |address| locator.clone().find(address))
    }
}

impl Locator {
    /// DNS goes on giving a deleted pod's address, or none for a new pod, for 30 s.
    async fn find(self: Arc<Self>, address: Address) -> io::Result<Vec<SocketAddr>> {
        let own_pod =
            address.host().split_once('.').filter(|(_, domain)| *domain == self.release.peers_domain());
        let location = match own_pod.and_then(|(pod, _)| self.release.ordinal_of(pod)) {
            Some(ordinal) => self.locate(ordinal).await,
            None => Location::Unknown,
        };
        match location {
            Location::At(ip) => Ok(vec![SocketAddr::new(ip, address.port())]),
            Location::Nowhere => Err(io::Error::other("its pod is not running")),
            Location::Unknown => Lookup::default().find(address).await,
        }
    }

    async fn locate(self: &Arc<Self>, ordinal: usize) -> Location {
        if let Some((location, _)) =
            self.known.lock().get(&ordinal).filter(|(_, until)| Instant::now() < *until)
        {
            return *location;
        }
        // A caller may give up sooner than the API server's silence is noted, and would then never get as far as DNS.
        tokio::spawn(self.clone().ask(ordinal)).await.unwrap_or(Location::Unknown)
    }

    async fn ask(self: Arc<Self>, ordinal: usize) -> Location {
        let (location, lifetime) = match self.release.pod(ordinal).await {
            Ok(pod) => {
                let ip = pod.and_then(|pod| pod.0["status"]["podIP"].as_str()?.parse().ok());
                (ip.map_or(Location::Nowhere, Location::At), LOCATION_LIFETIME)
            }
            Err(_) => (Location::Unknown, FAILURE_LIFETIME),
        };
        self.known.lock().insert(ordinal, (location, Instant::now() + lifetime));
        location
    }
}
