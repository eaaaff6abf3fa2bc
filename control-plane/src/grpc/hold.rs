//! An agent's stream: into the replica on the leader, or relayed there by any other node.

use std::sync::atomic::Ordering;

use fleetcap_proto::{
    bounds::MAX_SLOTS_PER_AGENT,
    v1::{HoldRequest, HoldResponse, ToAgent, lease_service_client::LeaseServiceClient},
};
use fleetcap_transport::{Address, Channel};
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Status, Streaming};

use super::{
    Api,
    route::{LEADER_TIMEOUT, Repeat, Route, pass_of, relayed},
};
use crate::{
    auth::Pass,
    fault::Fault,
    leader::StreamId,
    runtime::node::{AgentSink, Input, Leadership},
};

/// Room for two messages to each of the most slots that an agent may have.
const MAX_UNSENT: usize = 2 * MAX_SLOTS_PER_AGENT;

pub type HoldStream = ReceiverStream<Result<HoldResponse, Status>>;
type Responses = mpsc::Sender<Result<HoldResponse, Status>>;

/// A stream to the leader on which nothing of the agent's has been sent yet.
struct Upstream {
    requests: mpsc::Sender<HoldRequest>,
    responses: Streaming<HoldResponse>,
    hello: HoldResponse,
}

impl Api {
    pub(super) async fn open_stream(
        &self,
        request: Request<Streaming<HoldRequest>>,
    ) -> Result<HoldStream, Status> {
        let (mut route, pass) = (self.route(&request), &pass_of(&request));
        let attempt = |leadership| async move {
            match leadership {
                Leadership::Remote(address, leader) => Upstream::open(&address, leader, pass).await.map(Some),
                _ => Ok(None),
            }
        };
        let upstream = self.on_leader(&mut route, Repeat::Harmless, LEADER_TIMEOUT, attempt).await?;
        let (responses, unsent) = mpsc::channel(MAX_UNSENT);
        match upstream {
            Some(upstream) => tokio::spawn(upstream.relay(route, request.into_inner(), responses)),
            None => tokio::spawn(self.clone().feed_replica(route.pass, request.into_inner(), responses)),
        };
        Ok(ReceiverStream::new(unsent))
    }

    async fn feed_replica(self, pass: Pass, mut requests: Streaming<HoldRequest>, responses: Responses) {
        let id = StreamId(self.node.streams_opened.fetch_add(1, Ordering::Relaxed));
        let (_reading, stop_reading) = oneshot::channel();
        let read = async {
            self.node
                .send(Input::StreamOpened(
                    id,
                    pass.access(),
                    AgentSink { responses: responses.clone(), _reading },
                ))
                .await?;
            while let Some(request) = requests.message().await? {
                if let Some(message) = request.message {
                    pass.pace(message.cost()).await;
                    self.node.send(Input::StreamMessage(id, message)).await?;
                }
            }
            Ok::<_, Status>(())
        };
        tokio::select! {
            outcome = read => if let Err(status) = outcome {
                let _ = responses.try_send(Err(status));
            },
            status = pass.revoked() => drop(responses.try_send(Err(status))),
            _ = stop_reading => return,
        }
        let _ = self.node.send(Input::StreamClosed(id)).await;
    }
}

impl Upstream {
    async fn open(address: &Address, leader: Channel, pass: &Pass) -> Result<Self, Status> {
        let (requests, unsent) = mpsc::channel(32);
        let mut client = LeaseServiceClient::new(leader);
        let mut responses = client.hold(relayed(pass, ReceiverStream::new(unsent))).await?.into_inner();
        let mut hello = responses.message().await?.ok_or(Fault::Superseded)?;
        if let Some(ToAgent::Hello(hello)) = &mut hello.message {
            hello.leader_address = address.to_string();
        }
        Ok(Self { requests, responses, hello })
    }

    /// One stream maps to one stream. No message is retried or skipped, and both ends close together.
    async fn relay(mut self, mut route: Route, mut from_agent: Streaming<HoldRequest>, to_agent: Responses) {
        let pass = route.pass.clone();
        let up = async {
            while let Some(request) = from_agent.message().await? {
                // If the leader has stopped reading, its status is on the way down.
                if self.requests.send(request).await.is_err() {
                    std::future::pending::<()>().await;
                }
            }
            Ok(())
        };
        let down = async {
            let mut next = Some(self.hello);
            while let Some(response) = next {
                to_agent.try_send(Ok(response)).map_err(|_| Fault::Silent)?;
                next = self.responses.message().await?;
            }
            Ok(())
        };
        let outcome: Result<(), Status> = tokio::select! {
            outcome = up => outcome,
            outcome = down => outcome,
            status = pass.revoked() => Err(status),
            () = route.leader_changed() => Err(Fault::Superseded.into()),
        };
        if let Err(status) = outcome {
            let _ = to_agent.try_send(Err(status));
        }
    }
}
