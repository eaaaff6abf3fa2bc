//! Checks a peer's message before raft-rs sees it, because raft-rs panics on much that no real peer sends.

use fleetcap_proto::Version;
use raft::{
    Raft,
    prelude::{Entry, EntryType, Message, MessageType::*},
};

use super::{
    entry::{command_in, conf_change_for},
    log::Log,
};
use crate::state::State;

/// Larger values would go to files that sled never syncs.
const MAX_ENTRY_BYTES: usize = 30 * 1024;
/// Leaves room to count on without overflow.
const MAX_NUMBER: u64 = 1 << 62;

pub fn vet(message: &Message, raft: &Raft<Log>, newest: Version) -> Result<(), &'static str> {
    let last_index = raft.raft_log.last_index();
    // A node that is behind must hear from members that it does not know of yet. raft-rs drops strangers' answers.
    let from_peer = ![raft.id, raft::INVALID_ID].contains(&message.from);
    require(message.to == raft.id && from_peer, "it is not from a peer to this node")?;
    let numbers = [message.term, message.log_term, message.index, message.commit, message.reject_hint];
    require(
        message.term > 0 && numbers.iter().all(|number| *number < MAX_NUMBER),
        "a number is out of range",
    )?;
    require(message.request_snapshot == 0 && message.priority == 0, "it uses a feature that is off")?;

    let current = message.term >= raft.term;
    match message.msg_type {
        MsgAppend => vet_append(message, newest),
        MsgAppendResponse => require(
            !current || message.reject || message.index <= last_index,
            "it acknowledges unsent entries",
        ),
        MsgHeartbeat => {
            require(!current || message.commit <= last_index, "it commits entries that this node lacks")
        }
        // Each can make this node campaign or lead, and a real one comes only once its log is on disk.
        MsgRequestVoteResponse | MsgRequestPreVoteResponse | MsgTimeoutNow => {
            require(raft.raft_log.persisted == last_index, "this node's disk is behind")
        }
        MsgSnapshot => {
            let (snapshot, position) = (message.get_snapshot(), message.get_snapshot().get_metadata());
            let plausible =
                (1..MAX_NUMBER).contains(&position.index) && (1..=message.term).contains(&position.term);
            let state = State::decode(&snapshot.data).map_err(|_| "its snapshot is unreadable")?;
            require(state.version <= newest, "its snapshot is of a newer version")?;
            let sound = state.members.voters().next().is_some()
                && !state.members.all().contains_key(&raft::INVALID_ID);
            require(
                plausible && sound && *position.get_conf_state() == state.members.conf_state(),
                "its snapshot is not of this cluster",
            )
        }
        MsgHeartbeatResponse | MsgRequestVote | MsgRequestPreVote => Ok(()),
        // Proposals and reads are made on the leader only, and an empty one would panic it.
        _ => Err("its type is never sent between nodes"),
    }
}

fn vet_append(message: &Message, newest: Version) -> Result<(), &'static str> {
    // raft-rs takes term 0 to match any index past the end of its log.
    require((message.index == 0) == (message.log_term == 0), "it follows an entry with no term")?;
    let mut previous = (message.index, message.log_term.max(1));
    for entry in &message.entries {
        let follows = entry.index == previous.0 + 1 && (previous.1..=message.term).contains(&entry.term);
        require(follows, "its entries are out of order")?;
        require(is_applicable(entry, newest), "an entry is unreadable")?;
        previous = (entry.index, entry.term);
    }
    Ok(())
}

fn is_applicable(entry: &Entry, newest: Version) -> bool {
    let Some(command) = command_in(entry) else { return false };
    let well_formed = match conf_change_for(&command) {
        // The state and raft-rs must make the same of it.
        Some(change) => {
            let binding = change.node_id != raft::INVALID_ID && command.decided_term == entry.term;
            let alike = protobuf::Message::parse_from_bytes(&entry.data).is_ok_and(|sent| change == sent);
            entry.entry_type == EntryType::EntryConfChange && binding && alike
        }
        None => {
            entry.entry_type == EntryType::EntryNormal && (entry.data.is_empty() || command.change.is_some())
        }
    };
    let is_known = command.change.is_none_or(|change| change.version() <= newest);
    well_formed && is_known && protobuf::Message::compute_size(entry) as usize <= MAX_ENTRY_BYTES
}

fn require(condition: bool, problem: &'static str) -> Result<(), &'static str> {
    if condition { Ok(()) } else { Err(problem) }
}
