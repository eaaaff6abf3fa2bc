//! What a node is told, and whether that fits together.

use std::{net::SocketAddr, path::PathBuf, sync::Arc, time::Duration};

use fleetcap_proto::internal::Identity;
use fleetcap_transport::{
    Address, CredentialSources, Credentials, Reloading,
    tls::{self, Acceptor, ClientCertificates},
};

use crate::{
    auth::{Callers, ServiceAccounts},
    founding::Peer,
    listener::Admission,
    registry::Registry,
    runtime::certificates::Certificates,
};

pub struct Config {
    /// By default the one in the data directory.
    pub node_id: Option<String>,
    pub listen: Address,
    pub advertise: Option<Address>,
    pub http_listen: Address,
    /// More names that the dashboard may be asked for by.
    pub http_hosts: Vec<String>,
    pub data_dir: PathBuf,
    /// Those to found a cluster with. Empty for a single node.
    pub peers: Vec<Peer>,
    /// Members of a cluster that this node is to be added to.
    pub join: Vec<Address>,
    /// It takes the place of those two.
    pub registry: Option<Arc<dyn Registry>>,
    /// How long a stop waits for the cluster to be able to spare the node.
    pub stop_wait: Duration,
    pub tls: Option<tls::Identity>,
    /// The roots of other nodes' certificates, and of clients'.
    pub tls_ca: Option<PathBuf>,
    pub callers: Option<Arc<Reloading<Callers>>>,
    pub service_accounts: Option<Arc<ServiceAccounts>>,
    pub allow_unauthenticated: bool,
}

impl Config {
    /// The peers must be in order.
    pub(super) fn check(&self) -> Result<(), String> {
        let peers = &self.peers;
        Err(if let Some(twins) = peers.windows(2).find(|pair| pair[0].node_id == pair[1].node_id) {
            format!("--peer names node {:?} twice", twins[0].node_id)
        } else if ![0, 1, 3, 5].contains(&peers.len()) {
            format!("--peer names {} nodes; name 3 or 5, this one included", peers.len())
        } else if !peers.is_empty() && self.own_peer().is_none() {
            "--node-id must say which of the peers this node is".into()
        } else if self.has_company() && self.tls.is_some() && self.tls_ca.is_none() {
            "--tls-ca must give the roots of the other nodes' certificates".into()
        } else if self.has_company()
            && self.callers.as_ref().is_some_and(|callers| callers.get().peers().next().is_none())
        {
            "--auth-file has no caller with the role peer, so the nodes could not talk to each other".into()
        } else {
            return Ok(());
        })
    }

    pub(super) fn check_against(&self, stored: &Identity) -> Result<(), String> {
        let founders: Vec<_> =
            stored.cluster.iter().flat_map(|cluster| &cluster.founders).map(|f| &f.node_id).collect();
        Err(if let Some(given) = self.node_id.as_ref().filter(|given| **given != stored.node_id) {
            format!("--node-id is {given:?}, but the data directory belongs to node {:?}", stored.node_id)
        } else if founders.len() > 1 && self.stands_alone() {
            // It would found a cluster of its own once its disk was lost.
            format!("the data directory belongs to a cluster of {founders:?}; pass --peer or --join")
        } else {
            return Ok(());
        })
    }

    /// Whether it would found a cluster without asking anyone.
    pub(super) fn stands_alone(&self) -> bool {
        !self.has_company() && self.registry.is_none()
    }

    fn has_company(&self) -> bool {
        self.peers.len() > 1 || !self.join.is_empty()
    }

    /// Empty if there is no telling.
    pub(super) fn own_address(&self, bound: SocketAddr) -> String {
        let given =
            self.advertise.as_ref().or(self.own_peer().map(|peer| &peer.address)).map(Address::to_string);
        // A name may be what its certificate has.
        let listening =
            if self.listen.as_str().ends_with(":0") { bound.to_string() } else { self.listen.to_string() };
        given.or((!bound.ip().is_unspecified()).then_some(listening)).unwrap_or_default()
    }

    pub(super) fn http_hosts(&self) -> Vec<String> {
        let own = [&self.http_listen, &self.listen]
            .into_iter()
            .chain(&self.advertise)
            .chain(self.own_peer().map(|peer| &peer.address));
        own.map(|address| address.host().into()).chain(self.http_hosts.clone()).collect()
    }

    pub(super) fn admission(&self) -> Admission {
        match (&self.callers, self.allow_unauthenticated) {
            (Some(_), _) => Admission::Authenticated,
            (None, true) => Admission::Anyone,
            (None, false) => Admission::AnyoneOnLoopback,
        }
    }

    pub(super) fn acceptor(&self, protocols: &'static [&str]) -> Result<Option<Acceptor>, String> {
        let clients = self.tls_ca.clone().map_or(ClientCertificates::Ignored, ClientCertificates::Optional);
        self.tls.clone().map(|identity| Acceptor::new(identity, clients, protocols)).transpose()
    }

    pub(super) fn certificates(&self) -> Result<Option<Arc<Reloading<Certificates>>>, String> {
        let Some(identity) = self.tls.clone() else { return Ok(None) };
        let roots = self.tls_ca.clone();
        Reloading::new(move || Certificates::read(&identity, roots.as_deref())).map(Some)
    }

    /// A node shows the others the certificate that it serves with.
    pub(super) fn credentials(&self) -> Result<Credentials, String> {
        let (tls_cert, tls_key) =
            self.tls.clone().filter(|_| self.tls_ca.is_some()).map(|it| (it.cert, it.key)).unzip();
        CredentialSources { tls_ca: self.tls_ca.clone(), tls_cert, tls_key, ..Default::default() }.load()
    }

    fn own_peer(&self) -> Option<&Peer> {
        self.peers.iter().find(|peer| Some(&peer.node_id) == self.node_id.as_ref())
    }
}
