//! Agents' streams: opening, closing, and keeping each within bounds.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use fleetcap_proto::{
    AgentId, LeaseId, LimitName, Moment,
    bounds::MAX_REQUESTS_PER_SECOND,
    v1::{Hello, ToAgent, ToLeader},
};

use super::{Access, Leader};
use crate::{fault::Fault, state::State};

pub const MAX_STREAMS: usize = 50_000;
const MAX_BURST: Duration = Duration::from_secs(1);
/// Agents speak at least every two seconds.
const MAX_SILENCE: Duration = Duration::from_secs(20);
pub const SWEEP_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct StreamId(pub u64);

#[derive(Debug)]
pub enum StreamOutput {
    Send(StreamId, ToAgent),
    Close(StreamId, Fault),
}

pub struct Stream {
    pub access: Arc<Access>,
    /// Set by `Attach`.
    pub agent: Option<(AgentId, String)>,
    pub leases: BTreeMap<LimitName, LeaseId>,
    pub opening: BTreeSet<LimitName>,
    pub renewing: bool,
    heard_at: Moment,
    /// When its messages so far will have been paid for.
    paid_at: Moment,
}

/// Kept while the agent has a stream or an attached lease, so that a late `Attach` is known to be late.
#[derive(Default)]
pub struct Agent {
    pub caller: Arc<str>,
    pub epoch: u64,
    pub stream: Option<StreamId>,
    pub attached: BTreeSet<LeaseId>,
}

impl Stream {
    pub fn admit(&mut self, now: Moment, message: &ToLeader) -> Result<(), Fault> {
        self.heard_at = now;
        self.paid_at = self.paid_at.max(now) + message.cost();
        if self.paid_at > now + MAX_BURST {
            return Err(Fault::Exhausted(format!(
                "an agent may send at most {MAX_REQUESTS_PER_SECOND} requests a second"
            )));
        }
        if self.agent.is_some() == matches!(message, ToLeader::Attach(_)) {
            return Err(Fault::invalid(
                "attach",
                "it must be a stream's first message, and be sent only once",
            ));
        }
        Ok(())
    }
}

impl Leader {
    pub fn handle_stream_opened(&mut self, now: Moment, id: StreamId, access: Arc<Access>) {
        if self.streams.len() >= MAX_STREAMS {
            let fault = Fault::Exhausted(format!("a cluster serves at most {MAX_STREAMS} agents"));
            return self.outputs.push_back(StreamOutput::Close(id, fault));
        }
        let (leases, opening) = Default::default();
        self.streams.insert(
            id,
            Stream { access, agent: None, leases, opening, renewing: false, heard_at: now, paid_at: now },
        );
        let hello = Hello { cluster_id: self.cluster_id, term: self.term, leader_address: String::new() };
        self.send(id, ToAgent::Hello(hello));
    }

    /// R2: a broken stream changes no count.
    pub fn handle_stream_closed(&mut self, now: Moment, id: StreamId, state: &State) {
        let Some(stream) = self.streams.remove(&id) else { return };
        if let Some((agent, _)) = stream.agent {
            self.agents.entry(agent).or_default().stream = None;
            self.forget_agent_if_gone(agent);
        }
        for lease in stream.leases.into_values() {
            self.unbind(now, lease, state);
        }
    }

    /// Ends every stream, with the term.
    pub fn step_down(self) -> impl Iterator<Item = StreamOutput> {
        let refused = self.outputs.into_iter().filter(|output| matches!(output, StreamOutput::Close(..)));
        refused.chain(self.streams.into_keys().map(|id| StreamOutput::Close(id, Fault::Superseded)))
    }

    pub fn stream_count(&self) -> usize {
        self.streams.len()
    }

    pub(super) fn close_stream(&mut self, now: Moment, id: StreamId, fault: Fault, state: &State) {
        self.handle_stream_closed(now, id, state);
        self.outputs.push_back(StreamOutput::Close(id, fault));
    }

    pub(super) fn close_silent_streams(&mut self, now: Moment, state: &State) {
        if now < self.sweep_at {
            return;
        }
        self.sweep_at = now + SWEEP_INTERVAL;
        let silent = self.streams.iter().filter(|(_, stream)| now > stream.heard_at + MAX_SILENCE);
        for id in silent.map(|(id, _)| *id).collect::<Vec<_>>() {
            self.close_stream(now, id, Fault::Silent, state);
        }
    }

    pub(super) fn forget_agent_if_gone(&mut self, id: AgentId) {
        if self.agents.get(&id).is_some_and(|agent| agent.stream.is_none() && agent.attached.is_empty()) {
            self.agents.remove(&id);
        }
    }

    fn unbind(&mut self, now: Moment, lease: LeaseId, state: &State) {
        let Some(tenure) = self.leases.get_mut(&lease) else { return };
        tenure.stream = None;
        let limit = tenure.limit.clone();
        self.book(&limit).withdraw(lease);
        self.settle(now, &limit, state);
    }
}
