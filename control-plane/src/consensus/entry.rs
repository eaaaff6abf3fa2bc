//! How a command travels in a Raft entry.

use fleetcap_proto::internal::{Change, Command};
use raft::prelude::{ConfChange, ConfChangeType, Entry, EntryType};

/// The empty entry that opens a term gives a command with no change.
pub fn command_in(entry: &Entry) -> Option<Command> {
    let bytes = if entry.entry_type == EntryType::EntryNormal { &entry.data } else { &entry.context };
    prost::Message::decode(&**bytes).ok()
}

/// What raft-rs must do about a command, if it changes the members.
pub fn conf_change_for(command: &Command) -> Option<ConfChange> {
    let Some(Change::ChangeMember(change)) = &command.change else { return None };
    let change_type = match &change.member {
        Some(member) if member.learner => ConfChangeType::AddLearnerNode,
        Some(_) => ConfChangeType::AddNode,
        None => ConfChangeType::RemoveNode,
    };
    Some(ConfChange { change_type, node_id: change.raft_id, ..Default::default() })
}
