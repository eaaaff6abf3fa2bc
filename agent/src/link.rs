//! Runs the protocol over gRPC, in real time.

use std::{error::Error, future::pending, pin::Pin, sync::Arc, time::Duration};

use fleetcap_proto::{
    Address, Credentials, LimitName, Resolver,
    bounds::MAX_SLOTS_PER_AGENT,
    v1::{Hello, HoldRequest, HoldResponse, ToAgent, lease_service_client::LeaseServiceClient},
};
use tokio::{
    sync::mpsc,
    time::{Instant, sleep},
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Status, Streaming};

use crate::{
    clock::{Clock, SystemClock},
    pool::{Gate, Pool},
    protocol::{Action, Agent, Config},
};

/// Room for an answer from each of the most slots that an agent may have, and then some.
const MAX_UNSENT: usize = 2 * MAX_SLOTS_PER_AGENT;
const MAX_RINGS_PER_TURN: usize = 64;

type Failure = Box<dyn Error + Send + Sync>;
type Dialled = Result<(Stream, Hello), Failure>;

/// The application's end of a link. Dropping it shuts the link down.
pub struct Handle {
    /// Bounded by the number of limits that an agent may use.
    commands: mpsc::UnboundedSender<Command>,
    bell: mpsc::Sender<Arc<Pool>>,
}

enum Command {
    AddLimit(LimitName, Arc<Gate>),
    ShutDown,
}

/// Does nothing until it is [run](Link::run).
pub struct Link {
    agent: Agent,
    commands: mpsc::UnboundedReceiver<Command>,
    rings: mpsc::Receiver<Arc<Pool>>,
    servers: Vec<Resolver>,
    credentials: Credentials,
    /// Picks the server, and then which of its addresses, so that both take turns.
    attempt: usize,
    /// The term whose leader was dialled directly without success so far.
    tried_directly: Option<u64>,
    connection: Connection,
}

enum Connection {
    None,
    Dialling(Pin<Box<dyn Future<Output = Dialled> + Send>>),
    Open(Box<Stream>),
}

struct Stream {
    outgoing: mpsc::Sender<HoldRequest>,
    incoming: Streaming<HoldResponse>,
}

enum Arrival {
    Greeted(Box<Stream>, Hello),
    Message(Option<ToAgent>),
}

impl Handle {
    /// Makes a gate, and has the link keep a lease for it.
    pub fn add_limit(&self, limit: LimitName) -> Arc<Gate> {
        let bell = self.bell.clone();
        let gate = Gate::new(limit.as_str(), move |pool| bell.try_send(pool).is_ok());
        self.command(Command::AddLimit(limit, gate.clone()));
        gate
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
        servers: Vec<Address>,
        credentials: Credentials,
        pod: String,
        cancel_linger: Duration,
    ) -> (Self, Handle) {
        // Straight from the system: two processes with one id would take each other's leases.
        let (high, low) = uuid::Uuid::new_v4().as_u64_pair();
        let agent = Agent::new(SystemClock.now(), Config { pod, cancel_linger, seed: high ^ low });
        let (sender, commands) = mpsc::unbounded_channel();
        let (bell, rings) = mpsc::channel(MAX_SLOTS_PER_AGENT);
        let handle = Handle { commands: sender, bell };
        let (servers, attempt) = (servers.into_iter().map(Resolver::new).collect(), usize::from(low as u16));
        (
            Self {
                agent,
                commands,
                rings,
                servers,
                credentials,
                attempt,
                tried_directly: None,
                connection: Connection::None,
            },
            handle,
        )
    }

    /// Ends when a shutdown is complete.
    pub async fn run(mut self) {
        let mut timer = std::pin::pin!(sleep(Duration::ZERO));
        let (mut abandoned, mut rung) = (false, Vec::new());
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
                1.. = self.rings.recv_many(&mut rung, MAX_RINGS_PER_TURN) => {
                    // A limit that was added before its pool rang may have arrived since commands were polled.
                    while let Ok(command) = self.commands.try_recv() {
                        self.obey(command);
                    }
                    let now = SystemClock.now();
                    rung.drain(..).for_each(|pool| self.agent.handle_rung(now, pool));
                }
                () = &mut timer => {}
            }
        }
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::AddLimit(limit, gate) => self.agent.add_limit(SystemClock.now(), limit, gate),
            Command::ShutDown => self.agent.shut_down(SystemClock.now()),
        }
    }

    fn receive(&mut self, arrival: Result<Arrival, Failure>) {
        let now = SystemClock.now();
        match arrival {
            Ok(Arrival::Greeted(stream, hello)) => {
                // Skipping the relay halves a borrow's delay, but only addresses that the user gave are dialled.
                let leader =
                    self.servers.iter().find(|server| server.address.as_str() == hello.leader_address);
                if let Some(leader) = leader.filter(|_| self.tried_directly != Some(hello.term)) {
                    self.tried_directly = Some(hello.term);
                    self.connection = Connection::Dialling(Box::pin(dial(
                        leader.clone(),
                        self.credentials.clone(),
                        self.attempt,
                    )));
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
                    self.agent.handle_denied(now, status.message())
                }
                _ => self.agent.handle_disconnected(now, &describe(&*failure)),
            },
        }
    }

    fn carry_out_actions(&mut self) {
        while let Some(action) = self.agent.poll_action() {
            match action {
                Action::Dial => {
                    self.attempt += 1;
                    let (round, server) =
                        (self.attempt / self.servers.len(), self.attempt % self.servers.len());
                    self.connection = Connection::Dialling(Box::pin(dial(
                        self.servers[server].clone(),
                        self.credentials.clone(),
                        round,
                    )));
                }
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
    let mut client =
        LeaseServiceClient::new(credentials.channel(server.endpoint(round).await?, &server.address));
    let (outgoing, unsent) = mpsc::channel(MAX_UNSENT);
    let incoming = client.hold(ReceiverStream::new(unsent)).await?.into_inner();
    let mut stream = Stream { outgoing, incoming };
    match stream.next().await? {
        Some(ToAgent::Hello(hello)) => Ok((stream, hello)),
        _ => Err("the node did not begin with Hello".into()),
    }
}

/// The innermost cause is the one that says "connection refused".
fn describe(failure: &(dyn Error + 'static)) -> String {
    std::iter::successors(Some(failure), |error| (*error).source()).last().unwrap_or(failure).to_string()
}
