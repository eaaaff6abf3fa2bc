//! `fleetcap lease`.

use fleetcap_proto::{
    LimitName,
    v1::{lease_service_client::LeaseServiceClient, *},
};

use crate::{
    connection::{ClientArgs, explain},
    output::{seconds, table, to_std},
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
    #[command(after_help = "Example:\n  fleetcap lease evict 17")]
    Evict {
        /// As `fleetcap lease list` shows it
        id: u64,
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
            let limit = limit.map(|name| name.to_string()).unwrap_or_default();
            let mut all = ListLeasesResponse::default();
            loop {
                let request =
                    ListLeasesRequest { limit: limit.clone(), page_size: 0, page_token: all.next_page_token };
                let page = service.list_leases(request).await.map_err(explain)?.into_inner();
                all.leases.extend(page.leases);
                all.next_page_token = page.next_page_token;
                if all.next_page_token.is_empty() {
                    return output.print(&all, |all| leases_table(&all.leases));
                }
            }
        }
        Command::Evict { id, force } => {
            let response = service.evict_lease(EvictLeaseRequest { id, force }).await.map_err(explain)?;
            let when = if force { "now" } else { "once the pod returns them or the lease expires" };
            output.print(response.get_ref(), |_| format!("evicted lease {id}; its permits are free {when}\n"))
        }
    }
}

pub fn leases_table(leases: &[Lease]) -> String {
    let header =
        ["ID", "LIMIT", "POD", "STATE", "PERMITS", "IN FLIGHT", "WAITING", "DEMAND", "RENEWED", "EXPIRES IN"];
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
        ]
    };
    table(header, leases.iter().map(row))
}
