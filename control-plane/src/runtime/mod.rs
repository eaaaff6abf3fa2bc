//! Runs a replica in real time: one task owns it, and one thread owns the disk.

pub mod board;
pub mod certificates;
pub mod directory;
mod leader_watch;
mod limit_metrics;
pub mod metrics;
pub mod node;
pub mod peers;
pub mod scrape;
pub mod watchers;

use std::{
    collections::BTreeMap,
    io,
    sync::{Arc, mpsc::SyncSender},
    time::{Duration, UNIX_EPOCH},
};

use fleetcap_proto::{Moment, v1::HoldResponse};
use raft::prelude::Snapshot;
use tokio::{
    sync::{mpsc, oneshot},
    task::JoinSet,
    time::{Instant, sleep_until},
};

use node::{AgentSink, Input, Leadership, Node};
use peers::Peers;
use watchers::Watchers;

use crate::{
    consensus::{Batch, PeerInput, Store},
    fault::Fault,
    leader::{StreamId, StreamOutput},
    replica::{KnownLeader, Output, Replica, Reply, RequestId},
};

const WALL_CLOCK_INTERVAL: Duration = Duration::from_millis(200);
/// How many inputs may share one turn of the loop, and so one write.
const MAX_INPUTS_PER_TURN: usize = 256;

pub struct Runtime {
    node: Arc<Node>,
    replica: Replica,
    /// The replica's time zero. A leader's clock may stand still in a suspend, since that only delays expiry.
    origin: Instant,
    peers: Peers,
    disk: SyncSender<Batch>,
    written: mpsc::Receiver<io::Result<()>>,
    encoding: JoinSet<Snapshot>,
    streams: BTreeMap<StreamId, AgentSink>,
    replies: BTreeMap<RequestId, oneshot::Sender<Result<Reply, Fault>>>,
    requests_made: u64,
    watchers: Watchers,
    known_leader: KnownLeader,
    leader_watch: JoinSet<()>,
    /// The last entry whose effect on the members has been passed on.
    followed: Option<u64>,
}

impl Runtime {
    /// `replica` must have been made at [`Moment::ZERO`].
    pub fn new(
        node: Arc<Node>,
        replica: Replica,
        mut store: impl Store + Send + 'static,
    ) -> io::Result<Self> {
        let (disk, batches) = std::sync::mpsc::sync_channel::<Batch>(1);
        let (report, written) = mpsc::channel(1);
        let write_seconds = node.metrics.disk_write_seconds.clone();
        std::thread::Builder::new().name("fleetcap-disk".into()).spawn(move || {
            let write = |batch| write_seconds.observe_closure_duration(|| store.write(&batch));
            batches.into_iter().map(write).try_for_each(|outcome| report.blocking_send(outcome))
        })?;
        Ok(Self {
            peers: Peers::new(node.clone()),
            node,
            replica,
            origin: Instant::now(),
            disk,
            written,
            encoding: JoinSet::new(),
            streams: BTreeMap::new(),
            replies: BTreeMap::new(),
            requests_made: 0,
            watchers: Watchers::default(),
            known_leader: KnownLeader::None,
            leader_watch: JoinSet::new(),
            followed: None,
        })
    }

    /// Returns only if a write fails, after which nothing on the disk can be trusted.
    pub async fn run(
        mut self,
        mut inputs: mpsc::Receiver<Input>,
        mut peer_inputs: mpsc::Receiver<PeerInput>,
    ) -> io::Error {
        let mut timer = std::pin::pin!(sleep_until(self.origin));
        let mut read_wall_clock_at = Moment::ZERO;
        let (mut from_clients, mut from_peers) = (Vec::new(), Vec::new());
        loop {
            tokio::select! {
                biased;
                outcome = self.written.recv() => match outcome {
                    Some(Ok(())) => self.replica.handle_written(),
                    Some(Err(error)) => return error,
                    None => return io::Error::other("the disk thread panicked"),
                },
                Some(encoded) = self.encoding.join_next() => match encoded {
                    Ok(snapshot) => self.replica.handle_encoded(snapshot),
                    Err(error) => return error.into(),
                },
                _ = peer_inputs.recv_many(&mut from_peers, MAX_INPUTS_PER_TURN) => {}
                _ = inputs.recv_many(&mut from_clients, MAX_INPUTS_PER_TURN) => {}
                () = &mut timer => {}
            }
            // Read after the inputs arrived, since a renewal must never be timed from before it was sent.
            let now = self.now();
            from_peers.drain(..).for_each(|input| self.replica.handle_peer(now, input));
            from_clients.drain(..).for_each(|input| self.handle(now, input));
            if now >= self.replica.next_timeout() {
                self.replica.handle_timeout(now);
            }
            if now >= read_wall_clock_at {
                read_wall_clock_at = now + WALL_CLOCK_INTERVAL;
                self.replica.handle_wall_clock(now, unix_ms());
            }
            while let Some(output) = self.replica.poll(now) {
                self.follow_version();
                self.follow_members();
                self.carry_out(now, output);
            }
            self.follow_version();
            self.follow_members();
            self.announce_leader();
            let now = self.now();
            self.watchers.work(&mut self.replica, now);
            let wake_at =
                self.replica.next_timeout().min(self.watchers.next_timeout()).min(read_wall_clock_at);
            let wake_at = self.origin + wake_at.since(Moment::ZERO);
            if wake_at != timer.deadline() || timer.is_elapsed() {
                timer.as_mut().reset(wake_at);
            }
        }
    }

    fn now(&self) -> Moment {
        Moment::ZERO + self.origin.elapsed()
    }

    fn handle(&mut self, now: Moment, input: Input) {
        match input {
            Input::StreamOpened(id, access, sink) => {
                self.streams.insert(id, sink);
                self.replica.handle_stream_opened(now, id, access);
            }
            Input::StreamMessage(id, message) => {
                self.node.metrics.count_received(&message);
                self.replica.handle_stream_message(now, id, message);
            }
            Input::StreamClosed(id) => self.drop_stream(now, id),
            Input::Request(request, reply) => {
                self.requests_made += 1;
                self.replies.insert(RequestId(self.requests_made), reply);
                self.replica.handle_request(now, RequestId(self.requests_made), request);
            }
            Input::Watch(only, reply) if self.replica.leader().is_some() => {
                self.watchers.add(only, reply, &mut self.replica)
            }
            Input::Watch(..) => {}
            Input::Inspect(look) => look(&self.replica, now),
            Input::HandOver => self.replica.hand_over(now),
        }
    }

    fn carry_out(&mut self, now: Moment, output: Output) {
        match output {
            Output::Peer(message) => self.peers.send(&message),
            // If the thread is gone, the loop is about to hear of it.
            Output::Write(batch) => drop(self.disk.try_send(batch)),
            Output::Encode { state, index, term } => {
                self.encoding.spawn_blocking(move || state.snapshot(index, term));
            }
            Output::Reply(id, reply) => drop(self.replies.remove(&id).map(|waiting| waiting.send(reply))),
            Output::Stream(StreamOutput::Send(id, message)) => {
                self.node.metrics.count_sent(&message);
                let response = Ok(HoldResponse { message: Some(message) });
                // Skipping a message would break the count, so an agent that does not read loses its stream.
                if self.streams.get(&id).is_some_and(|sink| sink.responses.try_send(response).is_err()) {
                    self.drop_stream(now, id);
                }
            }
            Output::Stream(StreamOutput::Close(id, fault)) => {
                if matches!(fault, Fault::Invalid(_) | Fault::Exhausted(_) | Fault::Denied(_)) {
                    tracing::warn!(cause = ?fault.to_string(), "closed an agent's stream");
                }
                if let Some(sink) = self.streams.remove(&id) {
                    let _ = sink.responses.try_send(Err(fault.into()));
                }
            }
        }
    }

    fn drop_stream(&mut self, now: Moment, id: StreamId) {
        self.streams.remove(&id);
        self.replica.handle_stream_closed(now, id);
    }

    fn follow_version(&self) {
        let version = self.replica.state().version;
        if *self.node.cluster_version.borrow() != version {
            tracing::info!(%version, "the cluster version is");
            self.node.cluster_version.send_replace(version);
        }
    }

    fn follow_members(&mut self) {
        let (applied, members) = (self.replica.applied_index(), self.replica.state().members.all());
        if self.followed.replace(applied) != Some(applied) && self.node.directory().follow(members) {
            let names: Vec<_> = members
                .values()
                .map(|it| format!("{}{}", it.node_id, if it.learner { " (learner)" } else { "" }))
                .collect();
            tracing::info!(?names, "the members are");
            self.peers.keep_only(|id| members.contains_key(id));
            self.node.identity.send_modify(|answer| answer.members = members.keys().copied().collect());
        }
    }

    fn announce_leader(&mut self) {
        if std::mem::replace(&mut self.known_leader, self.replica.known_leader()) == self.known_leader {
            return;
        }
        // A node that no longer leads has nothing true to tell them.
        self.watchers = Watchers::default();
        // Dropping the old set ends its task.
        self.leader_watch = JoinSet::new();
        let leadership = match self.known_leader {
            KnownLeader::None => Leadership::Unknown,
            KnownLeader::Elected => Leadership::Elected,
            KnownLeader::This { .. } => Leadership::Local,
            KnownLeader::Other { id, .. } => {
                let address = self.node.directory().address(id);
                address.map_or(Leadership::Unknown, |address| {
                    self.leader_watch.spawn(leader_watch::watch(self.node.clone(), id, address.clone()));
                    // Relayed calls do not share a connection with Raft.
                    Leadership::Remote(address.clone(), self.node.dial(&address))
                })
            }
        };
        self.node.leadership.send_replace(leadership);
    }
}

pub fn unix_ms() -> u64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64
}
