//! `fleetcap lease`.

use anyhow::ensure;
use fleetcap_proto::{
    LimitName,
    v1::{lease_service_client::LeaseServiceClient, *},
};
use fleetcap_transport::Channel;
use tonic::Code;

use crate::{
    connection::{ClientArgs, explain},
    output::{seconds, table, to_std},
    paging::read_all,
};

#[derive(clap::Args)]
#[command(after_help = "Example:\n  fleetcap lease list")]
pub struct Args {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    client: ClientArgs,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Show each pod's permits, use, waiters and last renewal
    #[command(after_help = "Example:\n  fleetcap lease list fraud-vendor")]
    List {
        /// Only this limit's leases
        limit: Option<LimitName>,
    },
    /// Stop renewing a lease. A pod that is still alive opens a new one once it has expired
    #[command(
        after_help = "Examples:\n  fleetcap lease evict 17\n  fleetcap lease evict --pod web-3 --force"
    )]
    #[command(group = clap::ArgGroup::new("leases").args(["id", "pod"]).required(true))]
    Evict {
        /// As `fleetcap lease list` shows it
        id: Option<u64>,
        /// In place of an id: every lease with this pod name, on every limit, alive or not
        #[arg(long, value_name = "NAME")]
        pod: Option<String>,
        /// Free its permits at once. If the pod is still making calls, the cap can be exceeded
        #[arg(long)]
        force: bool,
    },
}

pub async fn run(Args { command, client: ClientArgs { server, output } }: Args) -> anyhow::Result<()> {
    output.refuse_yaml()?;
    let mut service = LeaseServiceClient::new(server.connect().await?);
    match command {
        Command::List { limit } => {
            let leases = list(&mut service, limit.map(|name| name.to_string()).unwrap_or_default()).await?;
            let all = ListLeasesResponse { leases, next_page_token: String::new() };
            output.print(&all, |all| leases_table(&all.leases))
        }
        Command::Evict { id, pod, force } => {
            let mut ids = Vec::from_iter(id);
            if let Some(pod) = &pod {
                let leases = list(&mut service, String::new()).await?;
                ids.extend(leases.iter().filter(|lease| lease.pod == *pod).map(|lease| lease.id));
                ensure!(!ids.is_empty(), "no lease has the pod name {pod:?}; see `fleetcap lease list`");
            }
            let when = if force { "now" } else { "once the pod returns them or the lease expires" };
            let mut lines = String::new();
            for id in ids {
                match service.evict_lease(EvictLeaseRequest { id, force }).await {
                    Ok(_) => lines += &format!("evicted lease {id}; its permits are free {when}\n"),
                    Err(status) if pod.is_some() && status.code() == Code::NotFound => {
                        lines += &format!("lease {id} has just ended by itself\n")
                    }
                    Err(status) => return Err(explain(status)),
                }
            }
            output.print(&EvictLeaseResponse {}, |_| lines)
        }
    }
}

/// Of all limits, if `limit` is empty.
async fn list(service: &mut LeaseServiceClient<Channel>, limit: String) -> anyhow::Result<Vec<Lease>> {
    let all = read_all(async |page_token| {
        let request = ListLeasesRequest { limit: limit.clone(), page_size: 0, page_token };
        let page = service.list_leases(request).await?.into_inner();
        Ok((page.leases, page.next_page_token))
    });
    all.await
}

pub fn leases_table(leases: &[Lease]) -> String {
    let header = [
        "ID",
        "LIMIT",
        "POD",
        "STATE",
        "PERMITS",
        "IN FLIGHT",
        "WAITING",
        "DEMAND",
        "RENEWED",
        "EXPIRES IN",
        "WAITED",
        "PROGRAM",
    ];
    let row = |lease: &Lease| {
        [
            lease.id.to_string(),
            lease.limit.clone(),
            lease.pod.clone(),
            lease.state.clone(),
            lease.permits().to_string(),
            lease.in_flight().to_string(),
            lease.waiting().to_string(),
            lease.demand().to_string(),
            seconds(to_std(lease.since_renewal)) + " ago",
            seconds(to_std(lease.expires_in)),
            seconds(to_std(lease.waited)),
            lease.program.clone(),
        ]
    };
    table(header, leases.iter().map(row))
}
