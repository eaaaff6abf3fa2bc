//! Agents' streams, and which stream each lease is bound to (R4).

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use fleetcap_proto::{
    AgentId, Capabilities, Dialect, LeaseId, LimitName, Moment, Pace,
    bounds::{MAX_LEASES_PER_AGENT, MAX_REQUESTS_PER_SECOND},
    timing::MAX_SILENCE,
    v1::{Hello, ToAgent, ToLeader},
};

use super::Access;
use crate::fault::Fault;

const MAX_STREAMS: usize = 50_000;
const MAX_BURST: Duration = Duration::from_secs(1);
const SWEEP_INTERVAL: Duration = Duration::from_secs(5);

pub struct Sessions {
    streams: BTreeMap<StreamId, Stream>,
    agents: BTreeMap<AgentId, Agent>,
    /// Each lease that has been bound in this term.
    bindings: BTreeMap<LeaseId, Binding>,
    sweep_at: Moment,
    outputs: VecDeque<StreamOutput>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct StreamId(pub u64);

#[derive(Debug)]
pub enum StreamOutput {
    Send(StreamId, ToAgent),
    Close(StreamId, Fault),
}

/// What an agent says of itself when it attaches.
#[derive(Clone)]
pub struct Introduction {
    pub agent: AgentId,
    pub pod: Arc<str>,
    pub program: Arc<str>,
    pub capabilities: Capabilities,
    pub dialect: Dialect,
}

struct Stream {
    access: Arc<Access>,
    introduction: Option<Introduction>,
    leases: BTreeMap<LimitName, LeaseId>,
    opening: BTreeSet<LimitName>,
    heard_at: Moment,
    pace: Pace,
}

/// Kept while the agent has a stream or a binding, so that a late `Attach` is known to be late.
#[derive(Default)]
struct Agent {
    caller: Arc<str>,
    epoch: u64,
    stream: Option<StreamId>,
    bindings: usize,
}

struct Binding {
    agent: AgentId,
    limit: LimitName,
    /// `None` while the lease is silent.
    stream: Option<StreamId>,
}

impl Sessions {
    pub(super) fn new(now: Moment) -> Self {
        let (streams, agents, bindings, outputs) = Default::default();
        Self { streams, agents, bindings, sweep_at: now + SWEEP_INTERVAL, outputs }
    }

    pub fn stream_count(&self) -> usize {
        self.streams.len()
    }

    pub fn stream_of(&self, lease: LeaseId) -> Option<StreamId> {
        self.bindings.get(&lease)?.stream
    }

    /// Empty unless the lease has a stream, and its pod is a job.
    pub fn program_of(&self, lease: LeaseId) -> &str {
        self.stream_of(lease).map_or("", |stream| &self.introduction(stream).program)
    }

    pub(super) fn is_open(&self, id: StreamId) -> bool {
        self.streams.contains_key(&id)
    }

    pub(super) fn access(&self, id: StreamId) -> &Arc<Access> {
        &self.streams[&id].access
    }

    pub(super) fn introduction(&self, id: StreamId) -> &Introduction {
        self.streams[&id].introduction.as_ref().expect("a stream's first message is Attach")
    }

    pub(super) fn open(&mut self, now: Moment, id: StreamId, access: Arc<Access>, hello: Hello) {
        if self.streams.len() >= MAX_STREAMS {
            return self
                .tell_closed(id, Fault::Exhausted(format!("a cluster serves at most {MAX_STREAMS} agents")));
        }
        let (leases, opening, pace) = Default::default();
        self.streams.insert(id, Stream { access, introduction: None, leases, opening, heard_at: now, pace });
        self.send(id, ToAgent::Hello(hello));
    }

    /// Gives the leases that it leaves silent.
    pub(super) fn close(&mut self, id: StreamId) -> BTreeMap<LimitName, LeaseId> {
        let Some(Stream { introduction, leases, .. }) = self.streams.remove(&id) else {
            return BTreeMap::new();
        };
        for lease in leases.values() {
            self.bindings.entry(*lease).and_modify(|binding| binding.stream = None);
        }
        if let Some(Introduction { agent, .. }) = introduction {
            self.edit_agent(agent, |agent| agent.stream.take_if(|stream| *stream == id));
        }
        leases
    }

    /// Fails if the stream may not send this message now.
    pub(super) fn admit(&mut self, now: Moment, id: StreamId, message: &ToLeader) -> Result<(), Fault> {
        let stream = self.stream(id);
        stream.heard_at = now;
        stream.pace.spend(now, message.cost());
        if now < stream.pace.ready_at(MAX_BURST) {
            return Err(Fault::Exhausted(format!(
                "an agent may send at most {MAX_REQUESTS_PER_SECOND} requests a second"
            )));
        }
        if stream.introduction.is_some() == matches!(message, ToLeader::Attach(_)) {
            return Err(Fault::invalid(
                "attach",
                "it must be a stream's first message, and be sent only once",
            ));
        }
        Ok(())
    }

    /// R4: only an agent's newest stream counts.
    pub(super) fn check_attach(&self, id: StreamId, agent: AgentId, epoch: u64) -> Result<(), Fault> {
        let known = self.agents.get(&agent);
        if epoch <= known.map_or(0, |agent| agent.epoch) {
            return Err(Fault::Superseded);
        }
        if known.is_some_and(|agent| !self.access(id).may_act_for(&agent.caller)) {
            return Err(Fault::Denied("agent_id: it is another caller's".into()));
        }
        Ok(())
    }

    /// Gives the agent's older stream, which must now be closed.
    #[must_use]
    pub(super) fn attach(
        &mut self,
        id: StreamId,
        introduction: Introduction,
        epoch: u64,
    ) -> Option<StreamId> {
        let (agent, caller) = (introduction.agent, self.access(id).caller.clone());
        self.stream(id).introduction = Some(introduction);
        self.edit_agent(agent, |agent| {
            agent.caller = caller;
            agent.epoch = epoch;
            agent.stream.replace(id)
        })
    }

    pub(super) fn begin_opening(&mut self, id: StreamId, limit: &LimitName) -> Result<(), Fault> {
        let stream = self.stream(id);
        check_lease_count(stream.leases.len() + stream.opening.len() + 1)?;
        if stream.leases.contains_key(limit) || !stream.opening.insert(limit.clone()) {
            return Err(Fault::invalid("limit", format!("this stream already has a lease on \"{limit}\"")));
        }
        Ok(())
    }

    pub(super) fn end_opening(&mut self, id: StreamId, limit: &LimitName) {
        self.stream(id).opening.remove(limit);
    }

    pub(super) fn bind(&mut self, id: StreamId, lease: LeaseId, limit: &LimitName) {
        let agent = self.introduction(id).agent;
        self.stream(id).leases.insert(limit.clone(), lease);
        if self.bindings.insert(lease, Binding { agent, limit: limit.clone(), stream: Some(id) }).is_none() {
            self.edit_agent(agent, |agent| agent.bindings += 1);
        }
    }

    /// The lease has ended, so its stream is free to open another on the same limit.
    pub(super) fn forget(&mut self, lease: LeaseId) {
        let Some(Binding { agent, limit, stream }) = self.bindings.remove(&lease) else { return };
        if let Some(id) = stream {
            self.stream(id).leases.remove(&limit);
        }
        self.edit_agent(agent, |agent| agent.bindings -= 1);
    }

    /// The streams that have said nothing for too long. It looks only every few seconds.
    pub(super) fn find_silent(&mut self, now: Moment) -> Vec<StreamId> {
        if now < self.sweep_at {
            return Vec::new();
        }
        self.sweep_at = now + SWEEP_INTERVAL;
        let silent = self.streams.iter().filter(|(_, stream)| now > stream.heard_at + MAX_SILENCE);
        silent.map(|(id, _)| *id).collect()
    }

    pub(super) fn next_timeout(&self) -> Moment {
        self.sweep_at
    }

    pub(super) fn send(&mut self, to: StreamId, message: ToAgent) {
        self.outputs.push_back(StreamOutput::Send(to, message));
    }

    /// A silent lease's agent hears nothing, and learns what it missed by attaching.
    pub(super) fn send_to_holder(&mut self, lease: LeaseId, message: ToAgent) {
        if let Some(stream) = self.stream_of(lease) {
            self.send(stream, message);
        }
    }

    pub(super) fn tell_closed(&mut self, id: StreamId, fault: Fault) {
        self.outputs.push_back(StreamOutput::Close(id, fault));
    }

    pub(super) fn poll_output(&mut self) -> Option<StreamOutput> {
        self.outputs.pop_front()
    }

    pub(super) fn close_all(self) -> impl Iterator<Item = StreamOutput> {
        let refused = self.outputs.into_iter().filter(|output| matches!(output, StreamOutput::Close(..)));
        refused.chain(self.streams.into_keys().map(|id| StreamOutput::Close(id, Fault::Superseded)))
    }

    fn stream(&mut self, id: StreamId) -> &mut Stream {
        self.streams.get_mut(&id).expect("messages from closed streams are dropped")
    }

    fn edit_agent<T>(&mut self, id: AgentId, change: impl FnOnce(&mut Agent) -> T) -> T {
        let agent = self.agents.entry(id).or_default();
        let outcome = change(agent);
        if agent.stream.is_none() && agent.bindings == 0 {
            self.agents.remove(&id);
        }
        outcome
    }
}

pub(super) fn check_lease_count(leases: usize) -> Result<(), Fault> {
    if leases > MAX_LEASES_PER_AGENT {
        return Err(Fault::Exhausted(format!("an agent holds at most {MAX_LEASES_PER_AGENT} leases")));
    }
    Ok(())
}
