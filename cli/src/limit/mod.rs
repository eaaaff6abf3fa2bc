//! `fleetcap limit`.

mod advise;
pub mod changes;
pub mod file;
mod set;
mod tables;

use std::io::{self, Write};

use fleetcap_proto::{
    LimitName,
    v1::{limit_service_client::LimitServiceClient, *},
};

pub use tables::parts_tables;

use crate::{
    connection::{ClientArgs, explain},
    output::Format,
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
    let mut service = LimitServiceClient::new(server.connect().await?);
    match command {
        Command::Set(args) => {
            let response = service.set_limit(args.into_request()?).await.map_err(explain)?;
            output.print(response.get_ref(), |response| response.limit.iter().map(tables::details).collect())
        }
        Command::Get { name } => {
            let response =
                service.get_limit(GetLimitRequest { name: name.to_string() }).await.map_err(explain)?;
            output.print(response.get_ref(), |response| response.limit.iter().map(tables::details).collect())
        }
        Command::List => {
            let mut all = ListLimitsResponse::default();
            loop {
                let request = ListLimitsRequest { page_size: 0, page_token: all.next_page_token };
                let page = service.list_limits(request).await.map_err(explain)?.into_inner();
                all.limits.extend(page.limits);
                all.next_page_token = page.next_page_token;
                if all.next_page_token.is_empty() {
                    break;
                }
            }
            match output {
                Format::Yaml => Ok(io::stdout().write_all(file::write(all.limits)?.as_bytes())?),
                _ => output.print(&all, |all| tables::limits(&all.limits)),
            }
        }
        Command::History { name } => {
            let (name, mut all) =
                (name.map(|name| name.to_string()).unwrap_or_default(), ListHistoryResponse::default());
            loop {
                let request =
                    ListHistoryRequest { name: name.clone(), page_size: 0, page_token: all.next_page_token };
                let page = service.list_history(request).await.map_err(explain)?.into_inner();
                all.changes.extend(page.changes);
                all.next_page_token = page.next_page_token;
                if all.next_page_token.is_empty() {
                    return output.print(&all, |all| changes::history(&all.changes));
                }
            }
        }
        Command::Advise { name } => {
            let response =
                service.advise_limit(AdviseLimitRequest { name: name.to_string() }).await.map_err(explain)?;
            output.print(response.get_ref(), advise::describe)
        }
        Command::Delete { name, if_version } => {
            let request = DeleteLimitRequest { name: name.to_string(), if_version };
            let response = service.delete_limit(request).await.map_err(explain)?;
            output.print(response.get_ref(), |_| format!("deleted {name}\n"))
        }
    }
}
