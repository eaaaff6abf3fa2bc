//! Operators' requests while they wait: changes for their log entry, and queries for a quorum round.

use std::collections::{BTreeMap, VecDeque};

use fleetcap_proto::{LimitName, v1};
use prost::Message;

use super::{Goal, Query};
use crate::{
    fault::Fault,
    insight::View,
    leader::Proposals,
    state::{Applied, Author, Change, State, public::show_revision, stored::store_named},
};

/// Under the most that an entry may take, and above the largest single limit.
const MAX_CHUNK_BYTES: usize = 28 * 1024;

#[derive(Default)]
pub struct Requests {
    /// By the request id in their log entry.
    changes: BTreeMap<u64, RequestId>,
    /// With the quorum round that each waits for.
    queries: VecDeque<(u64, RequestId, Query)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RequestId(pub u64);

#[derive(Clone, Debug)]
#[expect(clippy::large_enum_variant, reason = "few are held at once, and only until they are answered")]
pub enum Request {
    Change(Change, Author),
    Members(Goal),
    /// Ends the limit's pauses, which are not in the log.
    Resume(LimitName),
    Query(Query),
}

#[derive(Debug)]
pub enum Reply {
    Done,
    Limit(Box<v1::Limit>),
    Changes(Vec<v1::LimitChange>),
    Advice(Box<v1::AdviseLimitResponse>),
    Limits(v1::ListLimitsResponse),
    Leases(v1::ListLeasesResponse),
    History(v1::ListHistoryResponse),
    /// The state as of that entry. Encoding it here would hold renewals up.
    Backup {
        state: Box<State>,
        index: u64,
    },
}

impl Requests {
    pub fn count(&self) -> usize {
        self.changes.len() + self.queries.len()
    }

    pub fn add_change(&mut self, id: RequestId, change: Change, author: &Author, proposals: &mut Proposals) {
        let proposed =
            in_chunks(change).into_iter().map(|chunk| proposals.push_as(Some(author.clone()), chunk));
        self.changes.extend(proposed.max().map(|last| (last, id)));
    }

    pub fn add_query(&mut self, id: RequestId, query: Query, round: u64) {
        self.queries.push_back((round, id, query));
    }

    pub fn awaits_round(&self) -> bool {
        !self.queries.is_empty()
    }

    pub fn take_change(&mut self, request_id: u64) -> Option<RequestId> {
        self.changes.remove(&request_id)
    }

    pub fn pop_confirmed(&mut self, round: u64) -> Option<(RequestId, Query)> {
        self.queries.pop_front_if(|(awaited, ..)| *awaited <= round).map(|(_, id, query)| (id, query))
    }

    pub fn abandon(self) -> impl Iterator<Item = (RequestId, Fault)> {
        let changes = self.changes.into_values().map(|id| (id, Fault::OutcomeUnknown));
        changes.chain(self.queries.into_iter().map(|(_, id, _)| (id, Fault::NotLeader)))
    }
}

impl Reply {
    pub(super) fn to_change(applied: Applied, view: &View) -> Result<Self, Fault> {
        Ok(match applied {
            Applied::LimitSet(name) => {
                Self::Limit(Box::new(view.limit(&name, view.state.limits.live(&name)?)))
            }
            Applied::LimitsApplied(revisions) => {
                Self::Changes(revisions.into_iter().map(show_revision).collect())
            }
            _ => Self::Done,
        })
    }
}

/// Splits a long list of limits over several entries.
fn in_chunks(change: Change) -> Vec<Change> {
    let Change::ApplyLimits { limits, prune, .. } = change else { return vec![change] };
    let (mut chunks, mut chunk, mut bytes) = (Vec::new(), Vec::new(), 0);
    for limit in limits {
        // A tag and a length go before each.
        let size = store_named(limit.clone()).encoded_len() + 4;
        if bytes + size > MAX_CHUNK_BYTES {
            chunks.push(Change::ApplyLimits { limits: std::mem::take(&mut chunk), prune, more_follow: true });
            bytes = 0;
        }
        bytes += size;
        chunk.push(limit);
    }
    chunks.push(Change::ApplyLimits { limits: chunk, prune, more_follow: false });
    chunks
}
