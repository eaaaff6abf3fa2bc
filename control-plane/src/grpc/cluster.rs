//! `ClusterService`.

use std::time::Duration;

use fleetcap_proto::{
    internal::Identity,
    v1::{cluster_service_client::ClusterServiceClient as Client, cluster_service_server::ClusterService, *},
    words::MemberRole,
};
use fleetcap_transport::Address;
use tokio::task::spawn_blocking;
use tokio_stream::StreamExt;
use tonic::{Code, Request, Response, Status};

use super::{
    Api,
    entrance::newest_version,
    route::{LEADER_TIMEOUT, Repeat, pass_of, relayed, wrong_reply},
};
use crate::{
    backup,
    fault::{Fault, parse_name},
    replica::{self, Goal, Query, Reply},
    runtime::node::Leadership,
};

/// Short, because the status is wanted most when there is no leader.
const STATUS_TIMEOUT: Duration = Duration::from_secs(2);
const IDENTIFY_TIMEOUT: Duration = Duration::from_secs(3);
const BACKUP_TIMEOUT: Duration = Duration::from_secs(60);
const BACKUP_PIECE_BYTES: usize = 256 * 1024;

type Answer<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl ClusterService for Api {
    async fn get_status(&self, request: Request<GetStatusRequest>) -> Answer<GetStatusResponse> {
        let route = self.route(&request);
        let status = match self.leaders_status(&request, STATUS_TIMEOUT).await {
            Ok(status) => Some(status),
            Err(status) if route.is_relayed() => return Err(status),
            Err(_) => self.node.status().await,
        };
        status
            .map(Response::new)
            .ok_or_else(|| Status::unavailable(self.node.readiness().err().unwrap_or_default()))
    }

    async fn add_member(&self, request: Request<AddMemberRequest>) -> Answer<AddMemberResponse> {
        let (message, pass) = (request.get_ref(), &pass_of(&request));
        parse_name("node_id", &message.node_id)?;
        let address = &message.address.parse().map_err(|problem| Fault::invalid("address", problem))?;
        let attempt = |leadership| async move {
            if let Leadership::Remote(_, leader) = leadership {
                return Client::new(leader).add_member(relayed(pass, message.clone())).await;
            }
            let goal = self.vet_newcomer(&message.node_id, address).await?;
            self.node.request(replica::Request::Members(goal)).await?;
            Ok(Response::new(AddMemberResponse {}))
        };
        self.on_leader(&mut self.route(&request), Repeat::Harmless, LEADER_TIMEOUT, attempt).await
    }

    async fn remove_member(&self, request: Request<RemoveMemberRequest>) -> Answer<RemoveMemberResponse> {
        let name = parse_name("node_id", &request.get_ref().node_id)?.to_string();
        if self
            .leaders_status(&request, LEADER_TIMEOUT)
            .await?
            .members
            .iter()
            .all(|member| member.node_id != name)
        {
            return Err(Fault::UnknownMember(name).into());
        }
        let relay = async |leader, request| Client::new(leader).remove_member(request).await;
        match self
            .answer(
                request,
                replica::Request::Members(Goal::Remove(name)),
                |_| Some(RemoveMemberResponse {}),
                relay,
            )
            .await
        {
            // An earlier attempt worked, although its answer was lost.
            Err(status) if status.code() == Code::NotFound => Ok(Response::new(RemoveMemberResponse {})),
            outcome => outcome,
        }
    }

    async fn transfer_leader(
        &self,
        mut request: Request<TransferLeaderRequest>,
    ) -> Answer<TransferLeaderResponse> {
        // Chosen once, or each attempt would move the leadership on again.
        if request.get_ref().node_id.is_empty() {
            let members = self.leaders_status(&request, LEADER_TIMEOUT).await?.members.into_iter();
            let best = members
                .filter(|member| member.is(MemberRole::Follower) && member.reachable())
                .min_by_key(Member::lag);
            request.get_mut().node_id =
                best.ok_or_else(|| Status::failed_precondition("no follower answers"))?.node_id;
        }
        let name = parse_name("node_id", &request.get_ref().node_id)?.to_string();
        let (work, respond) = (replica::Request::Members(Goal::Lead(name.clone())), |_| {
            Some(TransferLeaderResponse { leader: name.clone() })
        });
        self.answer(request, work, respond, async |leader, request| {
            Client::new(leader).transfer_leader(request).await
        })
        .await
    }

    type BackupStream = tonic::codegen::BoxStream<BackupResponse>;

    async fn backup(&self, request: Request<BackupRequest>) -> Answer<Self::BackupStream> {
        let pass = &pass_of(&request);
        self.leaders_status(&request, LEADER_TIMEOUT).await?;
        let attempt = |leadership| async move {
            if let Leadership::Remote(address, _) = leadership {
                // On the shared connection it would hold agents' messages up.
                let pieces =
                    Client::new(self.node.dial(&address)).backup(relayed(pass, BackupRequest {})).await?;
                return pieces.into_inner().collect::<Result<Vec<_>, _>>().await;
            }
            let Reply::Backup { state, index } =
                self.node.request(replica::Request::Query(Query::Backup)).await?
            else {
                return Err(wrong_reply());
            };
            let file = spawn_blocking(move || backup::write(&state, index)).await;
            let file = file.map_err(|error| Status::internal(error.to_string()))?;
            Ok(file.chunks(BACKUP_PIECE_BYTES).map(|piece| BackupResponse { piece: piece.into() }).collect())
        };
        let pieces =
            self.on_leader(&mut self.route(&request), Repeat::Harmless, BACKUP_TIMEOUT, attempt).await?;
        Ok(Response::new(Box::pin(tokio_stream::iter(pieces).map(Ok))))
    }
}

impl Api {
    async fn leaders_status<T>(
        &self,
        request: &Request<T>,
        time_limit: Duration,
    ) -> Result<GetStatusResponse, Status> {
        let pass = &pass_of(request);
        let attempt = |leadership| async move {
            if let Leadership::Remote(_, leader) = leadership {
                return Ok(Client::new(leader)
                    .get_status(relayed(pass, GetStatusRequest {}))
                    .await?
                    .into_inner());
            }
            self.node.request(replica::Request::Query(Query::Barrier)).await?;
            Ok(self.node.status().await.ok_or(Fault::NotLeader)?)
        };
        self.on_leader(&mut self.route(request), Repeat::Harmless, time_limit, attempt).await
    }

    /// Gives what would add the node at an address, if that is the one meant and can be added.
    pub(super) async fn vet_newcomer(&self, name: &str, address: &Address) -> Result<Goal, Fault> {
        let refuse = |problem: String| Err(Fault::Precondition(problem));
        let own = self.node.directory().address(self.node.introduction.raft_id);
        if own.is_none() {
            return refuse(
                "the leader does not know where others can reach it; start it with --advertise".into(),
            );
        }
        let answer = match self.node.identify(address, IDENTIFY_TIMEOUT).await {
            Ok(answer) => answer,
            Err(cause) => {
                return refuse(format!(
                    "address: the leader cannot reach {address} ({cause}); start the node with --join if it \
                     is not running, and try again in 30 s if its name is new, since DNS may have cached its absence"
                ));
            }
        };
        let newest_version = newest_version(answer.metadata());
        let Identity { node_id, raft_id, cluster, .. } = answer.into_inner().identity.unwrap_or_default();
        // One that was removed may have been left behind by any number of changes, and must not come back.
        let is_member = self.node.is_member(raft_id);
        if node_id != name || raft_id == 0 {
            refuse(format!(
                "node_id: the node at {address} is {:?}",
                node_id.chars().take(63).collect::<String>()
            ))
        } else if cluster.is_some() && !is_member {
            refuse(format!(
                "the node at {address} already has data; start it with an empty --data-dir, and with --join"
            ))
        } else {
            self.node.directory().note_address(raft_id, address.clone());
            Ok(Goal::Add { raft_id, node_id, address: address.to_string(), newest_version })
        }
    }
}
