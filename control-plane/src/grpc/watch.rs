//! A watch: read from the shared pictures on the leader, or relayed from there by any other node.

use std::{sync::Arc, time::Duration};

use fleetcap_proto::v1::{
    Timeline, WatchLimitsRequest, WatchLimitsResponse, limit_service_client::LimitServiceClient,
};
use tokio::{
    sync::{mpsc, oneshot},
    time::timeout,
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Request, Status, Streaming};

use super::{
    Api,
    route::{LEADER_TIMEOUT, Repeat, pass_of, relayed},
    watch_reader::{Reader, WatchBudget, fell_behind},
};
use crate::{
    fault::{Fault, parse_optional_name},
    replica::{self, Query},
    runtime::node::{Input, Leadership},
};

/// A watcher that takes nothing for this long is dropped.
const READ_TIMEOUT: Duration = Duration::from_secs(20);
const RELAY_WINDOW_BYTES: u32 = 64 * 1024;

pub type WatchStream = ReceiverStream<Result<WatchLimitsResponse, Status>>;
type Responses = mpsc::Sender<Result<WatchLimitsResponse, Status>>;

enum Feed {
    Local(Reader, Option<Timeline>),
    Relayed(Box<Streaming<WatchLimitsResponse>>),
}

impl Api {
    pub(crate) async fn watch(&self, request: Request<WatchLimitsRequest>) -> Result<WatchStream, Status> {
        let (message, only) = (request.get_ref(), &parse_optional_name("name", &request.get_ref().name)?);
        let (pass, watch_permit) = (&pass_of(&request), self.watches.admit()?);
        let attempt = |leadership| async move {
            if let Leadership::Remote(address, _) = leadership {
                // On the shared connection, what a slow watcher left unread would use up the agents' window.
                let leader = self.node.dial_with_window(&address, Some(RELAY_WINDOW_BYTES));
                let responses =
                    LimitServiceClient::new(leader).watch_limits(relayed(pass, message.clone())).await?;
                return Ok(Feed::Relayed(Box::new(responses.into_inner())));
            }
            self.node.request(replica::Request::Query(Query::Barrier)).await?;
            let (reply, subscribed) = oneshot::channel();
            self.node.send(Input::Watch(only.clone(), reply)).await?;
            let subscription = subscribed.await.map_err(|_| Fault::NotLeader)?;
            let timeline = match only.clone().filter(|_| message.timeline) {
                Some(name) => self
                    .node
                    .inspect(move |replica, now| Some(replica.view(now)?.timeline(&name)))
                    .await
                    .flatten(),
                None => None,
            };
            Ok(Feed::Local(Reader::new(subscription, message.max_leases), timeline))
        };
        let mut route = self.route(&request);
        let feed = self.on_leader(&mut route, Repeat::Harmless, LEADER_TIMEOUT, attempt).await?;

        let ((responses, unsent), budget) = (mpsc::channel(1), self.watches.clone());
        tokio::spawn(async move {
            let pass = route.pass.clone();
            let status = tokio::select! {
                status = pass.revoked() => Some(status),
                Err(status) = feed.pump(&responses, budget) => status,
                () = route.leader_changed() => None,
                () = responses.closed() => None,
            };
            let status = status
                .unwrap_or_else(|| Status::unavailable("the leader has changed or stopped; watch again"));
            let _ = responses.send(Err(status)).await;
            drop(watch_permit);
        });
        Ok(ReceiverStream::new(unsent))
    }
}

impl Feed {
    /// It ends only with an error, which is the reason why the watch is over if there is a particular one.
    async fn pump(mut self, responses: &Responses, budget: Arc<WatchBudget>) -> Result<(), Option<Status>> {
        loop {
            // No batch is made before there is room for it, so a slow reader gets only the latest.
            let room = timeout(READ_TIMEOUT, responses.reserve()).await.map_err(|_| fell_behind())?;
            let room = room.map_err(|_| None)?;
            room.send(Ok(match &mut self {
                Self::Local(reader, timeline) => {
                    WatchLimitsResponse { timeline: timeline.take(), ..reader.next_batch(&budget).await? }
                }
                Self::Relayed(upstream) => {
                    let passed_on =
                        |status: Status| (status.code() == Code::ResourceExhausted).then_some(status);
                    upstream.message().await.map_err(passed_on)?.ok_or(None)?
                }
            }));
        }
    }
}
