//! Runs the protocol over gRPC, in real time.

use std::{error::Error, future::pending, pin::Pin, sync::Arc, time::Duration};

use fleetcap_proto::{
    LimitName,
    bounds::MAX_SLOTS_PER_AGENT,
    v1::{Hello, HoldRequest, HoldResponse, ToAgent, lease_service_client::LeaseServiceClient},
};
use fleetcap_transport::{Address, Channel, Credentials, Resolver, describe, tls_faults::is_mismatch};
use tokio::{
    sync::{mpsc, watch},
    time::{Instant, sleep},
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Status, Streaming};

use crate::{
    clock::{Clock, SystemClock},
    pool::{Groups, PodCaps, Pool, PoolGroup},
    protocol::{Action, Agent, Config},
};

/// Room for an answer from each of the most slots that an agent may have, and then some.
const MAX_UNSENT: usize = 2 * MAX_SLOTS_PER_AGENT;
const MAX_NOTIFICATIONS_PER_TURN: usize = 64;

type Failure = Box<dyn Error + Send + Sync>;
type Dialled = Result<(Stream, Hello), Failure>;

/// The application's end of a link. Dropping it shuts the link down.
pub struct Handle {
    /// Bounded by the number of limits that an agent may use.
    commands: mpsc::UnboundedSender<Command>,
    groups: Arc<Groups>,
    objection: watch::Receiver<Option<String>>,
}

enum Command {
    AddLimit(LimitName),
    RemoveLimit(LimitName),
    ShutDown,
}

/// Does nothing until it is [run](Link::run).
pub struct Link {
    agent: Agent,
    commands: mpsc::UnboundedReceiver<Command>,
    notifications: mpsc::Receiver<Arc<Pool>>,
    servers: Vec<Resolver>,
    credentials: Credentials,
    /// Picks the server, and then which of its addresses, so that both take turns.
    attempt: usize,
    /// The term whose leader was dialled directly without success so far.
    tried_directly: Option<u64>,
    connection: Connection,
    /// To a node that relayed the last stream and then ended it. It is alive, and soon knows the next leader.
    relay: Option<Channel>,
    objection: watch::Sender<Option<String>>,
}

enum Connection {
    None,
    Dialling(Pin<Box<dyn Future<Output = Dialled> + Send>>),
    Open(Box<Stream>),
}

struct Stream {
    /// Set if the node relays it.
    relay: Option<Channel>,
    outgoing: mpsc::Sender<HoldRequest>,
    incoming: Streaming<HoldResponse>,
}

enum Arrival {
    Greeted(Box<Stream>, Hello),
    Message(Option<ToAgent>),
}

impl Handle {
    /// Gives the limit's group, and has the link keep a lease for it.
    pub fn add_limit(&self, limit: LimitName) -> Arc<PoolGroup> {
        let group = self.groups.name(&limit);
        self.command(Command::AddLimit(limit));
        group
    }

    /// The application must make no more calls on its group.
    pub fn remove_limit(&self, limit: LimitName) {
        self.groups.release(&limit);
        self.command(Command::RemoveLimit(limit));
    }

    /// Why a node would not take this agent's credentials or TLS settings, unless one has taken them since.
    pub fn objection(&self) -> Option<String> {
        self.objection.borrow().clone()
    }

    pub fn shut_down(&self) {
        self.command(Command::ShutDown);
    }

    fn command(&self, command: Command) {
        // It fails only if the link has already shut down.
        let _ = self.commands.send(command);
    }
}

impl Link {
    /// `servers` must not be empty.
    pub fn new(
        mut servers: Vec<Address>,
        credentials: Credentials,
        pod: String,
        program: String,
        cancel_linger: Duration,
        caps: PodCaps,
    ) -> (Self, Handle) {
        // Straight from the system, since a fork copies any other generator. Two processes with one id would take each
        // other's leases.
        let [high, low] = [(); 2].map(|()| getrandom::u64().expect("the system has random numbers"));
        let (sender, commands) = mpsc::unbounded_channel();
        let (notify, notifications) = mpsc::channel(MAX_SLOTS_PER_AGENT);
        let groups = Groups::new(caps, move |pool| notify.try_send(pool).is_ok());
        let objection = watch::Sender::default();
        let handle = Handle { commands: sender, groups: groups.clone(), objection: objection.subscribe() };
        let agent =
            Agent::new(SystemClock.now(), Config { pod, program, cancel_linger, groups, seed: high ^ low });
        // In an order of its own, so that a lost node's agents do not all go to the same other one.
        fastrand::Rng::with_seed(high).shuffle(&mut servers);
        let (servers, attempt) = (servers.into_iter().map(Resolver::new).collect(), usize::from(low as u16));
        (
            Self {
                agent,
                commands,
                notifications,
                servers,
                credentials,
                attempt,
                tried_directly: None,
                connection: Connection::None,
                relay: None,
                objection,
            },
            handle,
        )
    }

    /// Ends when a shutdown is complete.
    pub async fn run(mut self) {
        let mut timer = std::pin::pin!(sleep(Duration::ZERO));
        let (mut abandoned, mut notified) = (false, Vec::new());
        loop {
            let now = SystemClock.now();
            self.agent.act(now);
            self.carry_out_actions();
            if self.agent.has_left(now) {
                return;
            }
            // This timer stands still during a suspend, but the agent never sleeps for more than a second.
            timer.as_mut().reset(Instant::now() + self.agent.next_timeout().since(now));
            tokio::select! {
                biased;
                command = self.commands.recv(), if !abandoned => {
                    abandoned = command.is_none();
                    self.obey(command.unwrap_or(Command::ShutDown));
                }
                arrival = self.connection.next() => self.receive(arrival),
                1.. = self.notifications.recv_many(&mut notified, MAX_NOTIFICATIONS_PER_TURN) => {
                    // A limit that was added before its pool asked for attention may have arrived since commands were polled.
                    while let Ok(command) = self.commands.try_recv() {
                        self.obey(command);
                    }
                    let now = SystemClock.now();
                    notified.drain(..).for_each(|pool| self.agent.handle_notified(now, pool));
                }
                () = &mut timer => {}
            }
        }
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::AddLimit(limit) => self.agent.add_limit(SystemClock.now(), &limit),
            Command::RemoveLimit(limit) => self.agent.remove_limit(SystemClock.now(), limit),
            Command::ShutDown => self.agent.shut_down(SystemClock.now()),
        }
    }

    fn receive(&mut self, arrival: Result<Arrival, Failure>) {
        let now = SystemClock.now();
        match arrival {
            Ok(Arrival::Greeted(stream, hello)) => {
                self.objection.send_replace(None);
                // Skipping the relay halves a borrow's delay, but only addresses that the user gave are dialled.
                let leader =
                    self.servers.iter().position(|server| server.address.as_str() == hello.leader_address);
                if let Some(leader) = leader.filter(|_| self.tried_directly != Some(hello.term)) {
                    self.tried_directly = Some(hello.term);
                    // The next attempt then goes to another node, as it must if this one is stopping.
                    self.attempt = (self.attempt / self.servers.len() + 1) * self.servers.len() + leader;
                    self.dial();
                    return;
                }
                if hello.leader_address.is_empty() {
                    self.tried_directly = None;
                }
                self.connection = Connection::Open(stream);
                self.agent.handle_message(now, ToAgent::Hello(hello));
            }
            Ok(Arrival::Message(Some(message))) => self.agent.handle_message(now, message),
            Ok(Arrival::Message(None)) => {}
            Err(failure) => match failure.downcast_ref::<Status>() {
                Some(status) if matches!(status.code(), Code::Unauthenticated | Code::PermissionDenied) => {
                    self.objection.send_replace(Some(status.message().into()));
                    self.agent.handle_denied(now, status.message())
                }
                status => {
                    // Only a status made by the transport has a source.
                    if let Connection::Open(stream) = &mut self.connection
                        && status.is_some_and(|status| status.source().is_none())
                    {
                        self.relay = stream.relay.take();
                    }
                    let cause = describe(&*failure);
                    self.agent.handle_disconnected(now, &cause);
                    if is_mismatch(&*failure) {
                        self.objection.send_replace(Some(cause));
                    }
                }
            },
        }
    }

    fn dial(&mut self) {
        let (round, server) = (self.attempt / self.servers.len(), self.attempt % self.servers.len());
        let dialling = dial(self.servers[server].clone(), self.credentials.clone(), round);
        self.connection = Connection::Dialling(Box::pin(dialling));
    }

    fn carry_out_actions(&mut self) {
        while let Some(action) = self.agent.poll_action() {
            match action {
                Action::Dial => match self.relay.take() {
                    Some(relay) => self.connection = Connection::Dialling(Box::pin(open_stream(relay))),
                    None => {
                        self.attempt += 1;
                        self.dial();
                    }
                },
                Action::HangUp => self.connection = Connection::None,
                Action::Send(message) => {
                    // Skipping a message would break the count, so the stream goes with it.
                    if !self.connection.send(HoldRequest { message: Some(message) }) {
                        self.agent.handle_disconnected(SystemClock.now(), "the node is not reading");
                    }
                }
            }
        }
    }
}

impl Connection {
    fn send(&self, request: HoldRequest) -> bool {
        matches!(self, Self::Open(stream) if stream.outgoing.try_send(request).is_ok())
    }

    /// Loses nothing if cancelled.
    async fn next(&mut self) -> Result<Arrival, Failure> {
        match self {
            Self::None => pending().await,
            Self::Dialling(dialling) => {
                dialling.await.map(|(stream, hello)| Arrival::Greeted(Box::new(stream), hello))
            }
            Self::Open(stream) => Ok(Arrival::Message(stream.next().await?)),
        }
    }
}

impl Stream {
    /// `None` is a kind of message that this version does not know.
    async fn next(&mut self) -> Result<Option<ToAgent>, Failure> {
        Ok(self.incoming.message().await?.ok_or("the node ended the stream")?.message)
    }
}

async fn dial(server: Resolver, credentials: Credentials, round: usize) -> Dialled {
    open_stream(credentials.channel(server.endpoint(round).await?, &server.address)).await
}

async fn open_stream(channel: Channel) -> Dialled {
    let (outgoing, unsent) = mpsc::channel(MAX_UNSENT);
    let incoming =
        LeaseServiceClient::new(channel.clone()).hold(ReceiverStream::new(unsent)).await?.into_inner();
    let mut stream = Stream { relay: None, outgoing, incoming };
    let Some(ToAgent::Hello(hello)) = stream.next().await? else {
        return Err("the node did not begin with Hello".into());
    };
    stream.relay = (!hello.leader_address.is_empty()).then_some(channel);
    Ok((stream, hello))
}
