//! How a command travels in a Raft entry.

use raft::prelude::{ConfChange, ConfChangeType, Entry, EntryType, Message, MessageType};

use crate::state::{Change, Command};

/// At most this much of an encoded entry is not its command.
const ENTRY_OVERHEAD_BYTES: usize = 32;

/// The empty entry that opens a term gives a command with no change.
pub fn command_in(entry: &Entry) -> Option<Command> {
    let bytes = if entry.entry_type == EntryType::EntryNormal { &entry.data } else { &entry.context };
    Command::decode(bytes).ok()
}

/// The first command, and those after it that fit in `bytes` and do not change the members.
///
/// Proposed one by one, each would have a message of its own, and a follower would write the first of them alone.
pub fn proposal(from: u64, commands: &[Command], bytes: usize) -> Message {
    let mut proposal = Message { msg_type: MessageType::MsgPropose, from, ..Default::default() };
    let mut size = 0;
    for command in commands.iter().take_while(|command| conf_change_for(command).is_none()) {
        let data = command.clone().encode();
        size += data.len() + ENTRY_OVERHEAD_BYTES;
        if size > bytes && !proposal.entries.is_empty() {
            break;
        }
        proposal.entries.push(Entry { data: data.into(), ..Default::default() });
    }
    proposal
}

/// What raft-rs must do about a command, if it changes the members.
pub fn conf_change_for(command: &Command) -> Option<ConfChange> {
    let Some(Change::ChangeMember { raft_id, member }) = &command.change else { return None };
    let change_type = match member {
        Some(member) if member.learner => ConfChangeType::AddLearnerNode,
        Some(_) => ConfChangeType::AddNode,
        None => ConfChangeType::RemoveNode,
    };
    Some(ConfChange { change_type, node_id: *raft_id, ..Default::default() })
}
