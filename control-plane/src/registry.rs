//! What an orchestrator knows of a cluster, and keeps outside the nodes' disks.

use fleetcap_transport::Lookup;

use crate::founding::Peer;

#[tonic::async_trait]
pub trait Registry: Send + Sync {
    /// The nodes that the cluster should have now, in order of node id, and at least one. It refuses if the
    /// orchestrator wants none.
    async fn nodes(&self) -> Result<Vec<Peer>, Error>;

    /// False for a member that an operator has added from elsewhere, which is theirs to remove.
    fn could_list(&self, node_id: &str) -> bool;

    /// Records a cluster's id, unless one is recorded. It refuses if that is another's.
    async fn record(&self, cluster_id: u64) -> Result<(), Error>;

    /// Finds a node that has moved sooner than a name server's cache would let it be found.
    fn lookup(&self) -> Lookup;
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Refused(String),
    #[error("{0}")]
    NoAnswer(String),
}
