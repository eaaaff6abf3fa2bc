//! Gets a call to the leader, wherever that is.

use std::{error::Error, time::Duration};

use fleetcap_transport::{Channel, causes};
use tokio::{sync::watch, time::timeout};
use tonic::{Code, Request, Response, Status, metadata::MetadataValue};

use super::Api;
use crate::{
    auth::{Pass, RELAYED},
    fault::Fault,
    replica::{self, Reply},
    runtime::{
        node::{Leadership, request_needing},
        unix_ms,
    },
    state::{Author, Change},
};

/// On a status: nothing was done.
const NOT_LEADER: &str = "fleetcap-not-leader";
/// Sees an election out.
pub const LEADER_TIMEOUT: Duration = Duration::from_secs(5);
/// For a leader that is handing over.
const RETRY_SOON: Duration = Duration::from_millis(100);
/// For a dead leader, which a whole fleet's streams would otherwise keep dialling until the election.
const RETRY_LATER: Duration = Duration::from_secs(1);

/// Whether a call may be made again when it is unknown if the leader got it.
#[derive(Clone, Copy, PartialEq)]
pub enum Repeat {
    Harmless,
    Never,
}

pub struct Route {
    pub pass: Pass,
    /// It is not relayed again, or two nodes with stale views could pass it back and forth.
    relayed: bool,
    leadership: watch::Receiver<Leadership>,
}

impl Route {
    pub fn is_relayed(&self) -> bool {
        self.relayed
    }

    /// Completes when the leader that was last tried is no longer the one. Streams must end then.
    pub async fn leader_changed(&mut self) {
        let _ = self.leadership.changed().await;
    }
}

impl Api {
    pub(super) fn route<T>(&self, request: &Request<T>) -> Route {
        Route {
            pass: pass_of(request),
            relayed: request.metadata().contains_key(RELAYED),
            leadership: self.node.leadership.subscribe(),
        }
    }

    /// Makes `attempt` on whichever node leads, until one has an answer.
    pub(super) async fn on_leader<T, F: Future<Output = Result<T, Status>>>(
        &self,
        route: &mut Route,
        repeat: Repeat,
        time_limit: Duration,
        attempt: impl Fn(Leadership) -> F,
    ) -> Result<T, Status> {
        let mut under_way = false;
        let attempts = async {
            loop {
                let leadership = route.leadership.borrow_and_update().clone();
                // A copy, so that waiting for a change does not use it up.
                let unchanged = route.leadership.clone();
                let changed = async || drop(unchanged.clone().changed().await);
                under_way = true;
                let outcome = match leadership {
                    Leadership::Local => attempt(leadership).await,
                    // The followers know of a new leader, and relay to it, a commit before it serves.
                    Leadership::Elected => {
                        under_way = false;
                        changed().await;
                        continue;
                    }
                    _ if route.relayed => return Err(Fault::NotLeader.into()),
                    Leadership::Stopped => return Err(Status::unavailable("this node is shutting down")),
                    Leadership::Unknown => Err(Fault::NotLeader.into()),
                    // A frozen leader never answers.
                    Leadership::Remote(..) => tokio::select! {
                        outcome = attempt(leadership) => outcome,
                        () = changed() => Err(Fault::OutcomeUnknown.into()),
                    },
                };
                under_way = false;
                let pause = match outcome {
                    Err(status) if status.metadata().contains_key(NOT_LEADER) => {
                        if matches!(*route.leadership.borrow(), Leadership::Unknown) {
                            RETRY_LATER
                        } else {
                            RETRY_SOON
                        }
                    }
                    Err(status) if !was_cut_off(&status) => return Err(status),
                    Err(status) if repeat == Repeat::Harmless || never_connected(&status) => RETRY_LATER,
                    Err(_) => return Err(Fault::OutcomeUnknown.into()),
                    Ok(answer) => return Ok(answer),
                };
                let _ = timeout(pause, changed()).await;
            }
        };
        timeout(time_limit, attempts).await.unwrap_or_else(|_| {
            Err(match self.node.readiness() {
                _ if under_way && repeat == Repeat::Never => Fault::OutcomeUnknown.into(),
                Err(obstacle) => Status::unavailable(obstacle),
                Ok(()) => Status::unavailable("the leader did not answer in time; try again"),
            })
        })
    }

    /// Answers a unary call: here by `work` and `respond`, or elsewhere by `relay`.
    pub(super) async fn answer<Q: Clone, A, F: Future<Output = Result<Response<A>, Status>>>(
        &self,
        request: Request<Q>,
        work: replica::Request,
        respond: impl Fn(Reply) -> Option<A>,
        relay: impl Fn(Channel, Request<Q>) -> F,
    ) -> Result<Response<A>, Status> {
        let repeat =
            if matches!(work, replica::Request::Change(..)) { Repeat::Never } else { Repeat::Harmless };
        let (message, pass, work, respond, relay) =
            (request.get_ref(), &pass_of(&request), &work, &respond, &relay);
        let attempt = |leadership| async move {
            match leadership {
                Leadership::Remote(_, channel) => {
                    Ok(relay(channel, relayed(pass, message.clone())).await?.into_inner())
                }
                _ => respond(self.node.request(work.clone()).await?).ok_or_else(wrong_reply),
            }
        };
        self.on_leader(&mut self.route(&request), repeat, LEADER_TIMEOUT, attempt).await.map(Response::new)
    }
}

/// Gives a reply's answer, if the reply is of the kind that its request always gets.
macro_rules! expecting {
    ($reply:pat => $answer:expr) => {
        |reply| if let $reply = reply { Some($answer) } else { None }
    };
}
pub(super) use expecting;

pub fn wrong_reply() -> Status {
    Status::internal("the leader gave the wrong kind of reply")
}

pub fn pass_of<T>(request: &Request<T>) -> Pass {
    request.extensions().get::<Pass>().expect("every call has been through the entrance").clone()
}

/// A change in the name of whoever sent the request.
pub fn change_by<T>(request: &Request<T>, change: Change) -> replica::Request {
    let caller = pass_of(request).access().caller.to_string();
    replica::Request::Change(change, Author { caller, unix_ms: unix_ms() })
}

pub fn relayed<T>(pass: &Pass, message: T) -> Request<T> {
    let mut request = request_needing(pass.oldest_version, message);
    let caller = pass.access().caller.parse().unwrap_or(MetadataValue::from_static(""));
    request.metadata_mut().insert(RELAYED, caller);
    request
}

fn never_connected(status: &Status) -> bool {
    causes(status).any(|cause| cause.is::<tonic::ConnectError>())
}

/// Only a status made by the transport has a source.
fn was_cut_off(status: &Status) -> bool {
    status.code() == Code::Unavailable || status.source().is_some()
}

impl From<Fault> for Status {
    fn from(fault: Fault) -> Self {
        let code = match fault {
            Fault::Invalid(_) => Code::InvalidArgument,
            Fault::UnknownLimit(_) | Fault::UnknownLease(_) | Fault::UnknownMember(_) => Code::NotFound,
            Fault::Precondition(_) => Code::FailedPrecondition,
            Fault::Denied(_) => Code::PermissionDenied,
            Fault::StaleVersion { .. } => Code::Aborted,
            Fault::Exhausted(_) => Code::ResourceExhausted,
            Fault::NotLeader | Fault::OutcomeUnknown | Fault::Superseded | Fault::Silent => Code::Unavailable,
        };
        let mut status = Self::new(code, fault.to_string());
        if fault == Fault::NotLeader {
            status.metadata_mut().insert(NOT_LEADER, MetadataValue::from_static("1"));
        }
        status
    }
}
