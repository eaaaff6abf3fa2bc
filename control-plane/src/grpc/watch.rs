//! A watch: fed from a mailbox on the leader, or relayed from there by any other node.

use std::{collections::BTreeSet, sync::Arc};

use fleetcap_proto::v1::{
    Limit, Timeline, WatchLimitsRequest, WatchLimitsResponse, limit_service_client::LimitServiceClient,
};
use prost::Message;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Status, Streaming};

use super::{
    Api, MAX_WATCHERS,
    route::{PATIENCE, Repeat, pass_of, relayed},
};
use crate::{
    fault::{Fault, parse_optional_name},
    replica::{self, Query},
    runtime::{
        node::{Input, Leadership},
        watchers::{Mailbox, Picture},
    },
};

/// With the largest limit on top, a batch still fits gRPC's usual 4 MiB.
const BATCH_BYTES: usize = 512 * 1024;

pub type WatchStream = ReceiverStream<Result<WatchLimitsResponse, Status>>;
type Responses = mpsc::Sender<Result<WatchLimitsResponse, Status>>;

enum Feed {
    Local { mailbox: Arc<Mailbox>, max_leases: Option<u32>, timeline: Option<Timeline> },
    Relayed(Box<Streaming<WatchLimitsResponse>>),
}

impl Api {
    pub(crate) async fn watch(&self, request: Request<WatchLimitsRequest>) -> Result<WatchStream, Status> {
        let (message, only) = (request.get_ref(), &parse_optional_name("name", &request.get_ref().name)?);
        let pass = &pass_of(&request);
        let too_many = |_| Fault::Exhausted(format!("a node serves at most {MAX_WATCHERS} watches"));
        let seat = self.watchers.clone().try_acquire_owned().map_err(too_many)?;
        let attempt = |leadership| async move {
            if let Leadership::Remote(address, _) = leadership {
                // On the shared connection, what a slow watcher left unread would use up the agents' window.
                let leader = self.node.dial(&address);
                let responses =
                    LimitServiceClient::new(leader).watch_limits(relayed(pass, message.clone())).await?;
                return Ok(Feed::Relayed(Box::new(responses.into_inner())));
            }
            self.node.request(replica::Request::Query(Query::Barrier)).await?;
            let mailbox = Arc::new(Mailbox::new(only.clone()));
            self.node.send(Input::Watch(mailbox.clone())).await?;
            let timeline = match only.clone().filter(|_| message.timeline) {
                Some(name) => self
                    .node
                    .inspect(move |replica, _| Some(replica.leader()?.view_timeline(&name)))
                    .await
                    .flatten(),
                None => None,
            };
            Ok(Feed::Local { mailbox, max_leases: message.max_leases, timeline })
        };
        let mut route = self.route(&request);
        let feed = self.on_leader(&mut route, Repeat::Harmless, PATIENCE, attempt).await?;

        // With no queue here, what a slow reader has not taken stays in the mailbox, where it is coalesced.
        let (responses, unsent) = mpsc::channel(1);
        tokio::spawn(async move {
            let pass = route.pass.clone();
            let status = tokio::select! {
                status = pass.revoked() => Some(status),
                status = feed.pump(&responses) => status,
                () = route.leader_changed() => None,
                () = responses.closed() => None,
            };
            let status = status.unwrap_or_else(|| Status::unavailable("the leader has changed; watch again"));
            let _ = responses.send(Err(status)).await;
            drop(seat);
        });
        Ok(ReceiverStream::new(unsent))
    }
}

impl Feed {
    /// Returns the reason why the watch is over, if there is a particular one.
    async fn pump(self, responses: &Responses) -> Option<Status> {
        match self {
            Self::Relayed(mut upstream) => loop {
                match upstream.message().await {
                    Ok(response) => responses.send(Ok(response?)).await.ok()?,
                    Err(status) => {
                        return (status.code() == tonic::Code::ResourceExhausted).then_some(status);
                    }
                }
            },
            Self::Local { mailbox, max_leases, timeline } => {
                pump_mailbox(&mailbox, max_leases, timeline, responses).await
            }
        }
    }
}

async fn pump_mailbox(
    mailbox: &Mailbox,
    max_leases: Option<u32>,
    mut timeline: Option<Timeline>,
    responses: &Responses,
) -> Option<Status> {
    let mut known = BTreeSet::new();
    let mut first = true;
    while let Some(updates) = mailbox.take().await {
        let (mut batch, mut bytes) =
            (WatchLimitsResponse { timeline: timeline.take(), ..Default::default() }, 0);
        for (name, limit) in updates {
            if bytes > BATCH_BYTES {
                bytes = 0;
                responses.send(Ok(std::mem::take(&mut batch))).await.ok()?;
            }
            if let Some(limit) = limit {
                bytes += batch.limits.push_mut(trimmed(&limit, max_leases)).encoded_len();
                known.insert(name);
            } else if known.remove(&name) {
                bytes += name.as_str().len();
                batch.deleted.push(name.to_string());
            }
        }
        if std::mem::take(&mut first) || bytes > 0 {
            responses.send(Ok(batch)).await.ok()?;
        }
    }
    Some(Status::resource_exhausted("this watch has fallen too far behind; watch again"))
}

/// The leases that stay are still oldest first.
fn trimmed(Picture { limit, leases }: &Picture, max_leases: Option<u32>) -> Limit {
    let mut kept: Vec<_> = leases.iter().collect();
    if let Some(most) = max_leases.map(|most| most as usize).filter(|most| *most < kept.len()) {
        kept.select_nth_unstable_by_key(most, |lease| {
            (std::cmp::Reverse((lease.permits(), lease.demand())), lease.id)
        });
        kept.truncate(most);
        kept.sort_by_key(|lease| lease.id);
    }
    Limit { leases: kept.into_iter().cloned().collect(), ..limit.clone() }
}
