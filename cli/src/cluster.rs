//! `fleetcap cluster`.

use fleetcap_proto::v1::{
    GetStatusRequest, GetStatusResponse, Member, cluster_service_client::ClusterServiceClient,
};

use crate::{
    connection::{ClientArgs, explain},
    output::{printable, table},
};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    client: ClientArgs,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Show the leader, and each member's role, lag and reachability
    Status,
}

pub async fn run(Args { command: Command::Status, client }: Args) -> anyhow::Result<()> {
    let mut service = ClusterServiceClient::new(client.server.connect().await?);
    let response = service.get_status(GetStatusRequest {}).await.map_err(explain)?;
    client.output.print(response.get_ref(), describe)
}

fn describe(status: &GetStatusResponse) -> String {
    let leader =
        if status.leader.is_empty() { "no leader".into() } else { format!("leader {}", status.leader) };
    let summary = format!("cluster {}, {leader}, term {}", status.cluster_id, status.term);
    let row = |member: &Member| {
        let reachable = member.reachable.map_or("?", |reachable| if reachable { "yes" } else { "no" });
        let lag = member.lag.map_or("?".into(), |lag| lag.to_string());
        [member.node_id.clone(), member.address.clone(), member.role.clone(), reachable.into(), lag]
    };
    let members = table(["NODE", "ADDRESS", "ROLE", "REACHABLE", "LAG"], status.members.iter().map(row));
    format!("{}\n\n{members}", printable(&summary))
}
