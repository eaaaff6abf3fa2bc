//! `fleetcap apply`.

use std::path::PathBuf;

use anyhow::{anyhow, ensure};
use fleetcap_proto::{
    bounds::{MAX_APPLIED_BYTES, MAX_APPLY_BYTES},
    v1::{ApplyLimitsRequest, ApplyLimitsResponse, limit_service_client::LimitServiceClient},
};
use prost::Message;

use crate::{
    connection::{ClientArgs, explain},
    limit::{changes, file},
    output::printable,
};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  fleetcap limit list --output yaml > limits.yaml
  fleetcap apply -f limits.yaml --prune --dry-run")]
pub struct Args {
    /// Limits in YAML or JSON, or - for standard input. A setting that it leaves out is reset
    #[arg(short, long, value_name = "FILE")]
    file: PathBuf,
    /// Only show what would change
    #[arg(long)]
    dry_run: bool,
    /// Delete the limits that the file leaves out
    #[arg(long)]
    prune: bool,
    #[command(flatten)]
    client: ClientArgs,
}

pub async fn run(Args { file, dry_run, prune, client }: Args) -> anyhow::Result<()> {
    client.output.refuse_yaml()?;
    let (places, limits): (Vec<_>, Vec<_>) = file::read(&file)?.into_iter().unzip();
    let request = ApplyLimitsRequest { limits, prune, dry_run };
    ensure!(
        request.encoded_len() <= MAX_APPLY_BYTES,
        "the limits in {} take more than {} MiB; split it",
        file.display(),
        MAX_APPLY_BYTES >> 20
    );
    let mut service =
        LimitServiceClient::new(client.server.connect().await?).max_decoding_message_size(MAX_APPLIED_BYTES);
    let response = service.apply_limits(request).await.map_err(|status| {
        let index = status
            .message()
            .strip_prefix("limits[")
            .and_then(|rest| rest.split_once(']')?.0.parse::<usize>().ok());
        match index.and_then(|index| places.get(index)) {
            Some(place) => anyhow!("{place}: {}", status.message()),
            None => explain(status),
        }
    })?;
    client.output.print(response.get_ref(), |response| describe(response, places.len(), dry_run))
}

fn describe(response: &ApplyLimitsResponse, in_file: usize, dry_run: bool) -> String {
    let mut lines = Vec::new();
    for change in &response.changes {
        lines.push(format!("{} {}", change.action, change.limit));
        lines.extend(change.fields.iter().map(|field| format!("  {}", changes::describe(field))));
    }
    let count = |action| response.changes.iter().filter(|change| change.action == action).count();
    let [created, changed, deleted] = ["created", "changed", "deleted"].map(count);
    let (unchanged, remark) = (
        in_file.saturating_sub(created + changed),
        if dry_run { " (dry run: nothing was done)" } else { "" },
    );
    lines.push(format!(
        "{created} created, {changed} changed, {deleted} deleted, {unchanged} unchanged{remark}"
    ));
    lines.iter().map(|line| printable(line) + "\n").collect()
}
