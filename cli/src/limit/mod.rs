//! `fleetcap limit`.

mod advise;
pub mod changes;
pub mod diagnosis;
mod export;
pub mod file;
mod set;
mod tables;

use std::io::{self, Write};

use anyhow::{anyhow, ensure};
use fleetcap_proto::{
    LimitName, Version,
    v1::{cluster_service_client::ClusterServiceClient, limit_service_client::LimitServiceClient, *},
};
use fleetcap_transport::Channel;
use tonic::Code;

pub use tables::class_and_key_tables;

use crate::{
    connection::{ClientArgs, explain},
    output::Format,
    paging::read_all,
};

#[derive(clap::Args)]
#[command(after_help = "Example:\n  fleetcap limit set fraud-vendor --max-concurrent 50")]
pub struct Args {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    client: ClientArgs,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Create a limit, or change only the settings given
    Set(Box<set::Args>),
    /// Show a limit, and each pod's permits, use, waiters and last renewal
    #[command(after_help = "Example:\n  fleetcap limit get fraud-vendor")]
    Get { name: LimitName },
    /// Show every limit
    #[command(after_help = "Example:\n  fleetcap limit list --output yaml > limits.yaml")]
    List,
    /// Show who changed what and when, newest first
    #[command(after_help = "Example:\n  fleetcap limit history fraud-vendor")]
    History {
        /// Only this limit, which need not exist any more
        name: Option<LimitName>,
    },
    /// Suggest a cap from the measured rate and length of calls
    #[command(after_help = "Example:\n  fleetcap limit advise fraud-vendor")]
    Advise { name: LimitName },
    /// End the pauses that the vendor asked for. Calls return gradually
    #[command(after_help = "Example:\n  fleetcap limit resume fraud-vendor")]
    Resume { name: LimitName },
    /// Delete a limit. Running calls finish, and new ones are refused
    #[command(after_help = "Example:\n  fleetcap limit delete fraud-vendor")]
    Delete {
        name: LimitName,
        /// Fail unless the limit is at this version
        #[arg(long, value_name = "VERSION")]
        if_version: Option<u64>,
    },
}

pub async fn run(Args { command, client: ClientArgs { server, output } }: Args) -> anyhow::Result<()> {
    if !matches!(command, Command::List) {
        output.refuse_yaml()?;
    }
    let channel = server.connect().await?;
    let mut service = LimitServiceClient::new(channel.clone());
    match command {
        Command::Set(args) => {
            let request = args.into_request()?;
            check_cluster_version(channel, std::slice::from_ref(&request)).await?;
            let response = service.set_limit(request).await.map_err(explain)?;
            output.print(response.get_ref(), |response| response.limit.iter().map(tables::settings).collect())
        }
        Command::Get { name } => {
            let response =
                service.get_limit(GetLimitRequest { name: name.to_string() }).await.map_err(explain)?;
            output.print(response.get_ref(), |response| response.limit.iter().map(tables::details).collect())
        }
        Command::List => {
            let all =
                ListLimitsResponse { limits: list(&mut service).await?, next_page_token: String::new() };
            match output {
                Format::Yaml => Ok(io::stdout().write_all(export::to_yaml(all.limits)?.as_bytes())?),
                _ => output.print(&all, |all| tables::overview(&all.limits)),
            }
        }
        Command::History { name } => {
            let name = name.map(|name| name.to_string()).unwrap_or_default();
            let changes = read_all(async |page_token| {
                let request = ListHistoryRequest { name: name.clone(), page_size: 0, page_token };
                let page = service.list_history(request).await?.into_inner();
                Ok((page.changes, page.next_page_token))
            });
            let all = ListHistoryResponse { changes: changes.await?, next_page_token: String::new() };
            output.print(&all, |all| changes::history(&all.changes))
        }
        Command::Advise { name } => {
            let response =
                service.advise_limit(AdviseLimitRequest { name: name.to_string() }).await.map_err(explain)?;
            output.print(response.get_ref(), advise::describe)
        }
        Command::Resume { name } => {
            let response = service.resume_limit(ResumeLimitRequest { name: name.to_string() }).await;
            let response = response.map_err(|status| match status.code() {
                Code::Unimplemented => anyhow!("this cluster is too old to have pauses"),
                _ => explain(status),
            })?;
            output.print(response.get_ref(), |_| format!("{name} has no pause now\n"))
        }
        Command::Delete { name, if_version } => {
            let request = DeleteLimitRequest { name: name.to_string(), if_version };
            let response = service.delete_limit(request).await.map_err(explain)?;
            output.print(response.get_ref(), |_| format!("deleted {name}\n"))
        }
    }
}

pub async fn list(
    service: &mut LimitServiceClient<Channel>,
) -> anyhow::Result<Vec<fleetcap_proto::v1::Limit>> {
    read_all(async |page_token| {
        let page = service.list_limits(ListLimitsRequest { page_size: 0, page_token }).await?.into_inner();
        Ok((page.limits, page.next_page_token))
    })
    .await
}

/// An older node would drop a setting that it does not know, and report success.
pub async fn check_cluster_version(channel: Channel, requests: &[SetLimitRequest]) -> anyhow::Result<()> {
    if requests.iter().all(|request| request.newest_setting().is_none()) {
        return Ok(());
    }
    let status = ClusterServiceClient::new(channel).get_status(GetStatusRequest {}).await.map_err(explain)?;
    check_fits(status.get_ref(), requests)
}

/// The same, by a status that has been read.
pub fn check_fits(status: &GetStatusResponse, requests: &[SetLimitRequest]) -> anyhow::Result<()> {
    let Some((setting, needed)) =
        requests.iter().filter_map(SetLimitRequest::newest_setting).max_by_key(|it| it.1)
    else {
        return Ok(());
    };
    let version = status.cluster_version.map_or(Version::FIRST, Version);
    ensure!(
        version >= needed,
        "{setting} needs cluster version {needed}, and the cluster is at {version}; \
         `fleetcap cluster status` shows which nodes to upgrade"
    );
    Ok(())
}
