//! `fleetcap limit`.

use anyhow::Context;
use fleetcap_proto::{
    LimitName,
    v1::{limit_service_client::LimitServiceClient, *},
};

use crate::{
    connection::{ClientArgs, connect, explain},
    lease,
    output::{setting, table},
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
    /// Create a limit, or change only the settings given
    #[command(after_help = "Example:\n  fleetcap limit set fraud-vendor --max-concurrent 50")]
    Set(Set),
    /// Show a limit, and each pod's permits, use, waiters and last renewal
    Get { name: LimitName },
    /// Show every limit
    List,
    /// Delete a limit. Running calls finish, and new ones are refused
    Delete {
        name: LimitName,
        /// Fail unless the limit is at this version
        #[arg(long, value_name = "VERSION")]
        if_version: Option<u64>,
    },
}

#[derive(clap::Args)]
struct Set {
    /// 1 to 63 of a-z 0-9 . _ -
    name: LimitName,
    /// The cap on calls in flight across the fleet. 0 pauses all calls
    #[arg(long, value_name = "CALLS", allow_negative_numbers = true)]
    #[arg(value_parser = clap::value_parser!(u32).range(0..=i64::from(fleetcap_proto::bounds::MAX_CONCURRENT)))]
    max_concurrent: Option<u32>,
    /// How long a pod admits calls after its last renewal [on creation: 10s]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, allow_hyphen_values = true)]
    lease_ttl: Option<prost_types::Duration>,
    /// How much longer its calls may run before its permits go to others [on creation: 5s]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, allow_hyphen_values = true)]
    grace: Option<prost_types::Duration>,
    /// What a pod does when its lease runs out [on creation: stop]
    #[arg(long, value_name = "MODE", value_parser = ["stop", "hold"])]
    on_outage: Option<String>,
    /// Fail unless the limit is at this version. 0 means that it must not exist
    #[arg(long, value_name = "VERSION")]
    if_version: Option<u64>,
}

pub async fn run(Args { command, client: ClientArgs { server, output } }: Args) -> anyhow::Result<()> {
    let mut service = LimitServiceClient::new(connect(&server).await?);
    match command {
        Command::Set(Set { name, max_concurrent, lease_ttl, grace, on_outage, if_version }) => {
            let (name, clear) = (name.to_string(), Vec::new());
            let request =
                SetLimitRequest { name, max_concurrent, lease_ttl, grace, on_outage, clear, if_version };
            let response = service.set_limit(request).await.map_err(explain)?;
            output.print(response.get_ref(), |response| limits_table(response.limit.as_slice()))
        }
        Command::Get { name } => {
            let response =
                service.get_limit(GetLimitRequest { name: name.to_string() }).await.map_err(explain)?;
            output.print(response.get_ref(), |response| {
                let leases =
                    response.limit.as_ref().map(|limit| &limit.leases).filter(|leases| !leases.is_empty());
                let leases = leases.map(|leases| format!("\n{}", lease::leases_table(leases)));
                limits_table(response.limit.as_slice()) + &leases.unwrap_or_default()
            })
        }
        Command::List => {
            let mut all = ListLimitsResponse::default();
            loop {
                let request = ListLimitsRequest { page_size: 0, page_token: all.next_page_token };
                let page = service.list_limits(request).await.map_err(explain)?.into_inner();
                all.limits.extend(page.limits);
                all.next_page_token = page.next_page_token;
                if all.next_page_token.is_empty() {
                    return output.print(&all, |all| limits_table(&all.limits));
                }
            }
        }
        Command::Delete { name, if_version } => {
            let request = DeleteLimitRequest { name: name.to_string(), if_version };
            let response = service.delete_limit(request).await.map_err(explain)?;
            output.print(response.get_ref(), |_| format!("deleted {name}\n"))
        }
    }
}

fn limits_table(limits: &[Limit]) -> String {
    let header = [
        "NAME",
        "CAP",
        "GRANTED",
        "IN FLIGHT",
        "DEMAND",
        "PODS",
        "TTL",
        "GRACE",
        "ON OUTAGE",
        "VERSION",
        "STATE",
    ];
    let row = |limit: &Limit| {
        [
            limit.name.clone(),
            limit.max_concurrent().to_string(),
            limit.granted().to_string(),
            limit.in_flight().to_string(),
            limit.demand().to_string(),
            limit.pods().to_string(),
            setting(limit.lease_ttl),
            setting(limit.grace),
            limit.on_outage.clone(),
            limit.version.to_string(),
            state(limit),
        ]
    };
    table(header, limits.iter().map(row))
}

pub fn state(limit: &Limit) -> String {
    match limit {
        _ if limit.promised() > limit.max_concurrent() => format!("draining from {}", limit.promised()),
        _ if !limit.enforced() => "leaving hold".into(),
        _ if limit.max_concurrent() == 0 => "paused".into(),
        _ if limit.saturated() => "saturated".into(),
        _ => "ok".into(),
    }
}

fn parse_duration(text: &str) -> anyhow::Result<prost_types::Duration> {
    Ok(humantime::parse_duration(text)
        .context("use a number with a unit, such as 10s or 500ms")?
        .try_into()?)
}
