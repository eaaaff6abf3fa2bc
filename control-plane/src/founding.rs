//! Decides which cluster a node with an empty data directory belongs to.
//!
//! Founding needs every named peer. A node that had lost its disk therefore always meets one that knows the
//! cluster, and can neither found a second one nor vote as its old self. It waits to be added, as any new node does.

use fleetcap_proto::internal::{Cluster, Founder, IdentifyResponse, Identity};
use fleetcap_transport::Address;

/// One `--peer` flag.
#[derive(Clone, Debug)]
pub struct Peer {
    pub node_id: String,
    pub address: Address,
}

/// `answers` has each peer's, in order of node id and including this node's own. An error says what to wait for.
pub fn decide(own: &Identity, answers: &[(&Peer, Option<IdentifyResponse>)]) -> Result<Cluster, String> {
    let known = answers.iter().filter_map(|(_, answer)| answer.as_ref()?.identity.as_ref()?.cluster.as_ref());
    if let Some(cluster) = { known }.find(|cluster| cluster.founders.iter().any(|f| f.raft_id == own.raft_id))
    {
        let (founders, named) = (cluster.founders.iter(), answers.iter().map(|(peer, _)| &peer.node_id));
        let same = founders.map(|founder| &founder.node_id).eq(named);
        return same
            .then(|| cluster.clone())
            .ok_or("the cluster was founded with other peers; check --peer".into());
    }
    if let Some(outcome) = join(own, answers.iter().filter_map(|(_, answer)| answer.as_ref())) {
        return outcome;
    }

    let missing: Vec<_> =
        answers.iter().filter(|(_, answer)| answer.is_none()).map(|(peer, _)| describe(peer)).collect();
    if !missing.is_empty() {
        return Err(format!("founding a cluster needs every peer; waiting for {}", missing.join(", ")));
    }
    let mut founders = Vec::new();
    for (peer, answer) in answers {
        let IdentifyResponse { identity, peers, .. } = answer.clone().unwrap_or_default();
        let Identity { node_id, raft_id, .. } = identity.unwrap_or_default();
        if node_id != peer.node_id || raft_id == 0 {
            return Err(format!("peer {} says that it is node {node_id:?}; check --peer", describe(peer)));
        }
        if !peers.iter().eq(answers.iter().map(|(peer, _)| &peer.node_id)) {
            return Err(format!("peer {} has the peers {peers:?}; give every node the same", describe(peer)));
        }
        founders.push(Founder { node_id, raft_id, address: peer.address.to_string() });
    }
    // Raft ids are random, so every founder arrives at the same fresh id with no further round.
    Ok(Cluster { id: founders.iter().fold(0, |id, founder| id ^ founder.raft_id), founders })
}

/// `None` if none of the nodes that answered is in a cluster.
pub fn join<'a>(
    own: &Identity,
    answers: impl Iterator<Item = &'a IdentifyResponse>,
) -> Option<Result<Cluster, String>> {
    let known = answers.filter_map(|answer| {
        Some((answer.members.contains(&own.raft_id), answer.identity.as_ref()?.cluster.as_ref()?))
    });
    Some(match known.max_by_key(|(added, _)| *added)? {
        (true, cluster) => Ok(cluster.clone()),
        (false, cluster) => Err(format!(
            "cluster {:016x} was founded without this data directory; to let it take part, run \
             `fleetcap cluster add {}=HOST:PORT --server ANOTHER-MEMBER`",
            cluster.id, own.node_id
        )),
    })
}

fn describe(peer: &Peer) -> String {
    format!("{}={}", peer.node_id, peer.address)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn node(name: &str, raft_id: u64, cluster: Option<&Cluster>) -> Option<Identity> {
        Some(Identity { node_id: name.into(), raft_id, cluster: cluster.cloned(), ..Default::default() })
    }

    fn decide_as_first(nodes: [Option<Identity>; 3]) -> Result<Cluster, String> {
        let names = ["a", "b", "c"].map(String::from);
        let peers = names.clone().map(|node_id| Peer { node_id, address: "host:1".parse().unwrap() });
        let answer = |identity| IdentifyResponse {
            identity: Some(identity),
            peers: names.to_vec(),
            ..Default::default()
        };
        let answers: Vec<_> = peers.iter().zip(nodes.clone().map(|identity| identity.map(answer))).collect();
        decide(nodes[0].as_ref().unwrap(), &answers)
    }

    #[test]
    fn a_wiped_node_neither_founds_a_cluster_nor_joins_as_its_old_self() {
        let cluster = decide_as_first([node("a", 1, None), node("b", 2, None), node("c", 4, None)]).unwrap();
        let founded = node("b", 2, Some(&cluster));
        assert_eq!(decide_as_first([node("a", 1, None), founded.clone(), None]), Ok(cluster));

        let alone = decide_as_first([node("a", 8, None), None, node("c", 16, None)]);
        assert!(alone.unwrap_err().contains("waiting for b=host:1"));
        let met = decide_as_first([node("a", 8, None), founded, node("c", 16, None)]);
        assert!(met.unwrap_err().contains("founded without this data directory"));
    }

    #[test]
    fn swapped_addresses_are_named() {
        let swapped = decide_as_first([node("a", 1, None), node("c", 4, None), node("b", 2, None)]);
        assert!(swapped.unwrap_err().contains("peer b=host:1 says that it is node \"c\""));
    }
}
