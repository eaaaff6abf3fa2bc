//! `fleetcap cluster`.

use std::time::Duration;

use anyhow::Context;
use fleetcap_control_plane::founding::Peer;
use fleetcap_proto::{
    v1::{cluster_service_client::ClusterServiceClient, *},
    words::MemberRole,
};
use tokio::time::{sleep, timeout};

use crate::{
    connection::{ClientArgs, explain},
    output::{printable, seconds, table, time, to_std},
    serve::{parse_node_id, parse_peer},
    values::Time,
};

const POLL_INTERVAL: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
#[command(after_help = "Example:\n  fleetcap cluster status --server 10.0.0.1:7400")]
pub struct Args {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    client: ClientArgs,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Show the leader, and each member's role, reachability, lag and version
    #[command(after_help = "Example:\n  fleetcap cluster status --output json")]
    Status,
    /// Show which certificate and callers each node has taken up, and when they last changed
    #[command(after_help = "Example:\n  fleetcap cluster credentials")]
    Credentials,
    /// Add a running node that has an empty data directory, or replace a lost one of the same name
    #[command(after_help = "Example:
  fleetcap serve --node-id 4 --listen 127.0.0.1:7440 --http-listen 127.0.0.1:7441 --data-dir data-4 --join 127.0.0.1:7400 &
  fleetcap cluster add 4=127.0.0.1:7440")]
    Add {
        /// Its --node-id, and where the other nodes reach it
        #[arg(value_name = "NAME=HOST:PORT", value_parser = parse_peer)]
        node: Peer,
        /// How long to wait for it to catch up and get its vote. 0s does not wait
        #[arg(long, value_name = "DURATION", default_value = "2m")]
        wait: Time,
    },
    /// Remove a node, the leader too, unless the rest would have no quorum
    #[command(after_help = "Example:\n  fleetcap cluster remove 3")]
    Remove {
        /// Its --node-id
        #[arg(value_name = "NAME", value_parser = parse_node_id)]
        node_id: String,
    },
    /// Make another node the leader
    #[command(after_help = "Example:\n  fleetcap cluster transfer-leader 2")]
    TransferLeader {
        /// Its --node-id [default: the follower that is furthest along]
        #[arg(value_name = "NAME", value_parser = parse_node_id)]
        node_id: Option<String>,
    },
}

pub async fn run(Args { command, client: ClientArgs { server, output } }: Args) -> anyhow::Result<()> {
    output.refuse_yaml()?;
    let mut service = ClusterServiceClient::new(server.connect().await?);
    match command {
        Command::Status => {
            output.print(service.get_status(GetStatusRequest {}).await.map_err(explain)?.get_ref(), describe)
        }
        Command::Credentials => {
            let status = service.get_status(GetStatusRequest {}).await.map_err(explain)?;
            output.print(status.get_ref(), describe_credentials)
        }
        Command::Add { node: Peer { node_id, address }, wait: Time(wait) } => {
            let request = AddMemberRequest { node_id: node_id.clone(), address: address.to_string() };
            let response = service.add_member(request).await.map_err(explain)?;
            let votes = |member: &Member| {
                member.node_id == node_id
                    && (member.is(MemberRole::Leader) || member.is(MemberRole::Follower))
            };
            let promotion = async {
                while !service
                    .get_status(GetStatusRequest {})
                    .await
                    .is_ok_and(|it| it.get_ref().members.iter().any(votes))
                {
                    sleep(POLL_INTERVAL).await;
                }
            };
            if !wait.is_zero() {
                let late = || {
                    format!(
                        "node {node_id} is still a learner, and gets its vote once it has caught up; see its log"
                    )
                };
                timeout(wait, promotion).await.ok().with_context(late)?;
            }
            output.print(response.get_ref(), |_| format!("added node {node_id}\n"))
        }
        Command::Remove { node_id } => {
            let response = service
                .remove_member(RemoveMemberRequest { node_id: node_id.clone() })
                .await
                .map_err(explain)?;
            output.print(response.get_ref(), |_| {
                format!("removed node {node_id}; stop it, and delete its data directory\n")
            })
        }
        Command::TransferLeader { node_id } => {
            let response = service
                .transfer_leader(TransferLeaderRequest { node_id: node_id.unwrap_or_default() })
                .await
                .map_err(explain)?;
            output.print(response.get_ref(), |response| {
                printable(&format!("node {} leads", response.leader)) + "\n"
            })
        }
    }
}

fn describe_credentials(status: &GetStatusResponse) -> String {
    let row = |member: &Member| {
        // What a silent node last said may be out of date.
        let Some(now) = member.credentials.as_ref().filter(|_| member.reachable()) else {
            return std::array::from_fn(
                |column| if column == 0 { member.node_id.clone() } else { "?".into() },
            );
        };
        let [roots, callers, tokens] = [now.roots, now.callers, now.tokens].map(|count| count.to_string());
        let (serial, expiry) = (now.certificate_serial.clone(), time(now.certificate_expiry));
        [member.node_id.clone(), time(now.changed), callers, tokens, roots, expiry, serial]
    };
    table(
        ["NODE", "CHANGED", "CALLERS", "TOKENS", "ROOTS", "EXPIRES", "SERIAL"],
        status.members.iter().map(row),
    )
}

pub fn describe(status: &GetStatusResponse) -> String {
    let leader =
        if status.leader.is_empty() { "no leader".into() } else { format!("leader {}", status.leader) };
    let restored = status
        .restore_wait
        .map(|wait| format!(", restored: no leases for another {}", seconds(to_std(Some(wait)))));
    let summary = format!(
        "cluster {}, {leader}, term {}, cluster version {}{}",
        status.cluster_id,
        status.term,
        status.cluster_version.unwrap_or(1),
        restored.unwrap_or_default()
    );
    let row = |member: &Member| {
        let reachable = member.reachable.map_or("?", |reachable| if reachable { "yes" } else { "no" });
        let lag = member.lag.map_or("?".into(), |lag| lag.to_string());
        let supports = member.newest_cluster_version.map_or("?".into(), |version| version.to_string());
        let [address, version] = [&member.address, &member.version]
            .map(|text| if text.is_empty() { "?".into() } else { text.clone() });
        [member.node_id.clone(), address, member.role.clone(), reachable.into(), lag, version, supports]
    };
    let members = table(
        ["NODE", "ADDRESS", "ROLE", "REACHABLE", "LAG", "VERSION", "SUPPORTS"],
        status.members.iter().map(row),
    );
    let warning = |member: &Member| {
        let line = format!(
            "warning: node {} would found a second cluster if it lost its data directory; restart it with --join",
            member.node_id
        );
        format!("\n{}\n", printable(&line))
    };
    let warnings: String = status.members.iter().filter(|member| member.stands_alone).map(warning).collect();
    format!("{}\n\n{members}{warnings}", printable(&summary))
}
