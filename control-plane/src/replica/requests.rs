//! Operators' requests: changes go through the log, and queries wait for a quorum round.

use std::ops::Bound;

use fleetcap_proto::{LeaseId, LimitName, Moment, internal::Change, v1};

use super::{Output, Replica};
use crate::{fault::Fault, state::Applied};

const MAX_WAITING_REQUESTS: usize = 10_000;
/// A page ends early rather than outgrow gRPC's usual 4 MiB.
const MAX_PAGE_BYTES: usize = 2 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RequestId(pub u64);

#[derive(Clone, Debug)]
pub enum Request {
    Change(Change),
    Query(Query),
}

#[derive(Clone, Debug)]
pub enum Query {
    /// Asks nothing, but what is read after its answer is up to date.
    Barrier,
    Limit(LimitName),
    Advice(LimitName),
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
    /// There is another page.
    pub more: bool,
}

impl Replica {
    /// Always answered by one [`Output::Reply`].
    pub fn handle_request(&mut self, id: RequestId, request: Request) {
        let Some(leader) = &mut self.leader else {
            return self.outputs.push_back(Output::Reply(id, Err(Fault::NotLeader)));
        };
        if self.changes.len() + self.queries.len() >= MAX_WAITING_REQUESTS {
            let fault =
                Fault::Exhausted(format!("{MAX_WAITING_REQUESTS} requests are already waiting; retry later"));
            return self.outputs.push_back(Output::Reply(id, Err(fault)));
        }
        match request {
            Request::Change(change) => drop(self.changes.insert(leader.propose(change), id)),
            Request::Query(query) => self.queries.push_back((self.consensus.next_round(), id, query)),
        }
    }

    pub(super) fn answer_change(&mut self, id: RequestId, outcome: Result<Applied, Fault>) {
        let reply = outcome.and_then(|applied| match (applied, &self.leader) {
            (Applied::LimitSet(name), Some(leader)) => {
                let limits = vec![leader.view_limit(&name, self.state.live_limit(&name)?)];
                Ok(Reply { limits, ..Default::default() })
            }
            _ => Ok(Reply::default()),
        });
        self.outputs.push_back(Output::Reply(id, reply));
    }

    pub(super) fn answer_query(&self, now: Moment, query: Query) -> Result<Reply, Fault> {
        let leader = self.leader.as_ref().ok_or(Fault::NotLeader)?;
        let mut reply = Reply::default();
        match query {
            Query::Barrier => {}
            Query::Limit(name) => reply.limits.push(self.view(now, &name).ok_or(Fault::UnknownLimit(name))?),
            Query::Advice(name) => {
                reply.advice = Some(Box::new(leader.advise(now, &name, self.state.live_limit(&name)?)))
            }
            Query::Limits { after, page_size } => {
                let mut live = self.state.limits_after(&after).filter(|(_, limit)| !limit.record.deleted);
                let mut bytes = 0;
                while let Some((name, limit)) =
                    (reply.limits.len() < page_size && bytes < MAX_PAGE_BYTES).then(|| live.next()).flatten()
                {
                    let view = leader.view_limit(name, limit);
                    bytes += prost::Message::encoded_len(&view);
                    reply.limits.push(view);
                }
                reply.more = live.next().is_some();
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
