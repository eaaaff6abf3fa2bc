//! Where each member is, from the flags, from the log, and from what members say of themselves.

use std::{collections::BTreeMap, net::SocketAddr};

use fleetcap_proto::{
    internal::{Identity, Sender},
    v1,
};
use fleetcap_transport::Address;
use prost::Message;

use crate::{founding::Peer, state::Member};

/// Bounds what is kept of nodes that are no members.
const MAX_HEARD: usize = 64;

#[derive(Clone, Default)]
pub struct Directory {
    flags: Vec<Peer>,
    /// A founder is where `--peer` says. Any other node may have taken over a name at another address.
    pinned: BTreeMap<u64, Address>,
    heard: BTreeMap<u64, Heard>,
    founders: BTreeMap<u64, Address>,
    members: BTreeMap<u64, Member>,
}

/// What a node last said of itself.
#[derive(Clone, Default)]
struct Heard {
    address: Option<Address>,
    release: String,
    http_listen: Option<SocketAddr>,
    stands_alone: bool,
    credentials: Option<v1::NodeCredentials>,
}

impl Directory {
    pub fn new(flags: Vec<Peer>, stored: &Identity, own: &Sender) -> Self {
        let mut directory = Self { flags, ..Self::default() };
        for founder in stored.cluster.iter().flat_map(|cluster| &cluster.founders) {
            let flagged = directory.flagged(&founder.node_id).filter(|_| founder.raft_id != own.raft_id);
            directory.pinned.extend(flagged.map(|address| (founder.raft_id, address)));
            directory.founders.extend(founder.address.parse().map(|address| (founder.raft_id, address)));
        }
        directory.heard.extend(
            stored
                .addresses
                .iter()
                .map(|(id, address)| (*id, Heard { address: address.parse().ok(), ..Heard::default() })),
        );
        directory.note(own);
        directory
    }

    pub fn note_address(&mut self, id: u64, address: Address) {
        self.heard.entry(id).or_default().address = Some(address);
    }

    /// What has been heard that would not be known after a restart.
    pub fn moves(&self) -> BTreeMap<u64, String> {
        let unheard = Self { heard: BTreeMap::new(), ..self.clone() };
        let moved = self.members.keys().filter_map(|id| {
            Some((*id, self.address(*id).filter(|now| Some(now) != unheard.address(*id).as_ref())?))
        });
        moved.map(|(id, address)| (id, address.to_string())).collect()
    }

    pub fn note(&mut self, sender: &Sender) {
        if self.heard.len() < MAX_HEARD
            || self.heard.contains_key(&sender.raft_id)
            || self.members.contains_key(&sender.raft_id)
        {
            self.heard.insert(
                sender.raft_id,
                Heard {
                    address: sender.address.parse().ok(),
                    release: sender.version.chars().take(40).collect(),
                    stands_alone: sender.stands_alone,
                    http_listen: sender.http_listen.parse().ok(),
                    credentials: sender.credentials.as_deref().and_then(|bytes| Message::decode(bytes).ok()),
                },
            );
        }
    }

    /// Says whether they have changed.
    pub fn follow(&mut self, members: &BTreeMap<u64, Member>) -> bool {
        let changed = self.members != *members;
        if changed {
            let before = std::mem::replace(&mut self.members, members.clone());
            self.heard.retain(|id, _| members.contains_key(id) || !before.contains_key(id));
        }
        changed
    }

    pub fn address(&self, id: u64) -> Option<Address> {
        let recorded = || {
            let member = self.members.get(&id)?;
            self.flagged(&member.node_id).or_else(|| member.address.parse().ok())
        };
        let heard = || self.heard.get(&id)?.address.clone();
        self.pinned
            .get(&id)
            .cloned()
            .or_else(heard)
            .or_else(recorded)
            .or_else(|| self.founders.get(&id).cloned())
    }

    /// What is known here of a member, for people.
    pub fn describe(&self, id: u64) -> v1::Member {
        let Heard { release, stands_alone, http_listen, credentials, .. } =
            self.heard.get(&id).cloned().unwrap_or_default();
        let address = self.address(id).map(|address| address.to_string()).unwrap_or_default();
        let http_address = http_listen.and_then(|listen| match listen.ip().is_unspecified() {
            true => Some(format!("{}:{}", address.rsplit_once(':')?.0, listen.port())),
            false => Some(listen.to_string()),
        });
        v1::Member {
            address,
            http_address: http_address.unwrap_or_default(),
            version: release,
            credentials,
            stands_alone: stands_alone && self.members.len() > 1,
            ..Default::default()
        }
    }

    fn flagged(&self, node_id: &str) -> Option<Address> {
        self.flags.iter().find(|peer| peer.node_id == node_id).map(|peer| peer.address.clone())
    }
}
