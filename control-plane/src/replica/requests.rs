//! Operators' requests: changes go through the log, and queries wait for a quorum round.

use std::ops::Bound;

use fleetcap_proto::{
    LeaseId, LimitName, Moment,
    internal::{ApplyLimits, Author, Change, HistoryRecord, Revision, SetLimit},
    v1,
};
use prost::Message;

use super::{Goal, Output, Replica};
use crate::{backup, fault::Fault, leader::timestamp, state::Applied};

const MAX_WAITING_REQUESTS: usize = 10_000;
/// A page ends early rather than outgrow gRPC's usual 4 MiB.
const MAX_PAGE_BYTES: usize = 2 << 20;
/// Under the most that an entry may take, and above the largest single limit.
const MAX_PART_BYTES: usize = 28 * 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RequestId(pub u64);

#[derive(Clone, Debug)]
pub enum Request {
    Change(Change, Author),
    Members(Goal),
    Query(Query),
}

#[derive(Clone, Debug)]
pub enum Query {
    /// Asks nothing, but what is read after its answer is up to date.
    Barrier,
    Limit(LimitName),
    Advice(LimitName),
    Backup,
    Rehearsal {
        limits: Vec<SetLimit>,
        prune: bool,
    },
    History {
        limit: Option<LimitName>,
        before: u64,
        page_size: usize,
    },
    Limits {
        after: String,
        page_size: usize,
    },
    Leases {
        limit: Option<LimitName>,
        after: LeaseId,
        page_size: usize,
    },
}

#[derive(Debug, Default)]
pub struct Reply {
    pub limits: Vec<v1::Limit>,
    pub leases: Vec<v1::Lease>,
    pub advice: Option<Box<v1::AdviseLimitResponse>>,
    pub changes: Vec<v1::LimitChange>,
    /// The sequence number of the last of those, if they are history.
    pub last_sequence: u64,
    pub backup: Vec<u8>,
    /// There is another page.
    pub more: bool,
}

impl Replica {
    /// Always answered by one [`Output::Reply`].
    pub fn handle_request(&mut self, now: Moment, id: RequestId, request: Request) {
        let Some(leader) = &mut self.leader else {
            return self.outputs.push_back(Output::Reply(id, Err(Fault::NotLeader)));
        };
        if self.changes.len() + self.queries.len() + self.errands.count() >= MAX_WAITING_REQUESTS {
            let fault =
                Fault::Exhausted(format!("{MAX_WAITING_REQUESTS} requests are already waiting; retry later"));
            return self.outputs.push_back(Output::Reply(id, Err(fault)));
        }
        match request {
            Request::Change(change, author) => {
                let proposed =
                    in_parts(change).into_iter().map(|part| leader.propose_as(Some(author.clone()), part));
                self.changes.extend(proposed.max().map(|last| (last, id)));
            }
            Request::Members(goal) => {
                self.errands.push(now, id, goal);
                self.tend_members(now);
            }
            Request::Query(query) => self.queries.push_back((self.consensus.next_round(), id, query)),
        }
    }

    pub(super) fn answer_change(&mut self, id: RequestId, outcome: Result<Applied, Fault>) {
        let reply = outcome.and_then(|applied| match (applied, &self.leader) {
            (Applied::LimitSet(name), Some(leader)) => {
                let limits = vec![leader.view_limit(&name, self.state.live_limit(&name)?)];
                Ok(Reply { limits, ..Default::default() })
            }
            (Applied::LimitsApplied(revisions), _) => Ok(Reply {
                changes: revisions.into_iter().map(view_revision).collect(),
                ..Default::default()
            }),
            _ => Ok(Reply::default()),
        });
        self.outputs.push_back(Output::Reply(id, reply));
    }

    pub(super) fn answer_query(&self, now: Moment, query: Query) -> Result<Reply, Fault> {
        let leader = self.leader.as_ref().ok_or(Fault::NotLeader)?;
        let mut reply = Reply::default();
        match query {
            Query::Barrier => {}
            Query::Backup => reply.backup = backup::write(&self.state, self.applied),
            Query::Rehearsal { limits, prune } => {
                reply.changes.extend(self.state.rehearse(&limits, prune)?.into_iter().map(view_revision))
            }
            Query::History { limit, before, page_size } => {
                let is_wanted = |record: &&HistoryRecord| {
                    let about = record.revision.as_ref().map(|revision| revision.limit.as_str());
                    record.sequence < before && limit.as_ref().is_none_or(|name| about == Some(name.as_str()))
                };
                let mut records = self.state.history().iter().rev().filter(is_wanted);
                for record in page(&mut records, page_size, |record| record.encoded_len()) {
                    reply.last_sequence = record.sequence;
                    reply.changes.push(view_record(record.clone()));
                }
                reply.more = records.next().is_some();
            }
            Query::Limit(name) => reply.limits.push(self.view(now, &name).ok_or(Fault::UnknownLimit(name))?),
            Query::Advice(name) => {
                reply.advice = Some(Box::new(leader.advise(now, &name, self.state.live_limit(&name)?)))
            }
            Query::Limits { after, page_size } => {
                let live = self.state.limits_after(&after).filter(|(_, limit)| !limit.record.deleted);
                let mut views = live.map(|(name, limit)| leader.view_limit(name, limit));
                reply.limits = page(&mut views, page_size, Message::encoded_len);
                reply.more = views.next().is_some();
            }
            Query::Leases { limit, after, page_size } => {
                let ids: Vec<_> = match limit {
                    Some(name) => {
                        let leases = &self.state.live_limit(&name)?.leases;
                        leases
                            .range((Bound::Excluded(after), Bound::Unbounded))
                            .take(page_size + 1)
                            .copied()
                            .collect()
                    }
                    None => self.state.leases_after(after).take(page_size + 1).map(|(id, _)| id).collect(),
                };
                let page = ids.iter().take(page_size);
                reply.leases.extend(page.filter_map(|id| leader.view_lease(now, *id, &self.state)));
                reply.more = ids.len() > page_size;
            }
        }
        Ok(reply)
    }
}

fn page<T>(items: &mut impl Iterator<Item = T>, page_size: usize, size_of: impl Fn(&T) -> usize) -> Vec<T> {
    let (mut page, mut bytes) = (Vec::new(), 0);
    while let Some(item) = (page.len() < page_size && bytes < MAX_PAGE_BYTES).then(|| items.next()).flatten()
    {
        bytes += size_of(&item);
        page.push(item);
    }
    page
}

fn in_parts(change: Change) -> Vec<Change> {
    let Change::ApplyLimits(ApplyLimits { limits, prune, .. }) = change else { return vec![change] };
    let (mut parts, mut part, mut bytes) = (Vec::new(), Vec::new(), 0);
    for limit in limits {
        // A tag and a length go before each.
        let size = limit.encoded_len() + 4;
        if bytes + size > MAX_PART_BYTES {
            parts.push(ApplyLimits { limits: std::mem::take(&mut part), more_follow: true, prune });
            bytes = 0;
        }
        bytes += size;
        part.push(limit);
    }
    parts.push(ApplyLimits { limits: part, more_follow: false, prune });
    parts.into_iter().map(Change::ApplyLimits).collect()
}

fn view_revision(Revision { limit, action, differences }: Revision) -> v1::LimitChange {
    let fields = differences.into_iter().map(|it| v1::FieldChange {
        field: it.field,
        before: it.before,
        after: it.after,
    });
    v1::LimitChange { limit, action, fields: fields.collect(), ..Default::default() }
}

fn view_record(record: HistoryRecord) -> v1::LimitChange {
    let Author { caller, unix_ms } = record.author.unwrap_or_default();
    let caller = if caller.is_empty() { "anonymous".into() } else { caller };
    v1::LimitChange { caller, time: timestamp(unix_ms), ..view_revision(record.revision.unwrap_or_default()) }
}
