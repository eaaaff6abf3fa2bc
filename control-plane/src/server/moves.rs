//! Keeps track of members that come back at other addresses.

use std::{convert::Infallible, io, time::Duration};

use fleetcap_proto::internal::Identity;
use fleetcap_transport::Address;
use tokio::time::sleep;

use crate::{
    runtime::node::{Leadership, Node},
    store::DataDir,
};

const SAVE_INTERVAL: Duration = Duration::from_millis(250);
const SEEK_INTERVAL: Duration = Duration::from_secs(2);
const IDENTIFY_TIMEOUT: Duration = Duration::from_secs(1);

/// Otherwise nodes that moved one by one would each forget, on restarting, where the others had gone.
pub async fn remember(node: &Node, mut dir: DataDir) -> io::Result<Infallible> {
    loop {
        sleep(SAVE_INTERVAL).await;
        let moves = node.directory().moves();
        if moves != dir.identity.addresses {
            node.identity
                .send_modify(|answer| answer.identity.get_or_insert_default().addresses = moves.clone());
            dir.identity.addresses = moves;
            dir = tokio::task::spawn_blocking(|| dir.save_identity().map(|()| dir)).await??;
        }
    }
}

/// A node that missed the leader's move, and then moved itself, can learn where the leader is only from a third.
pub async fn seek(node: &Node, join: &[Address]) -> Infallible {
    let identity_at =
        async |address: &Address| node.identify(address, IDENTIFY_TIMEOUT).await.ok()?.into_inner().identity;
    loop {
        sleep(SEEK_INTERVAL).await;
        if !matches!(*node.leadership.borrow(), Leadership::Unknown) {
            continue;
        }
        let members = node.identity.borrow().members.clone();
        let known: Vec<_> = members.iter().filter_map(|id| node.directory().address(*id)).collect();
        for asked in known.iter().chain(join) {
            let Some(Identity { raft_id, addresses, .. }) = identity_at(asked).await else { continue };
            let told = addresses.into_iter().filter_map(|(id, address)| Some((id, address.parse().ok()?)));
            for (id, address) in told.chain([(raft_id, asked.clone())]) {
                let is_news =
                    members.contains(&id) && id != node.introduction.raft_id && !known.contains(&address);
                // What another node remembers may be older than what this one does.
                if is_news && identity_at(&address).await.is_some_and(|there| there.raft_id == id) {
                    node.directory().note_address(id, address);
                }
            }
        }
    }
}
