//! `fleetcap apply`.

use std::{collections::BTreeSet, path::PathBuf, process::ExitCode};

use anyhow::{anyhow, ensure};
use fleetcap_proto::{
    bounds::{MAX_APPLIED_BYTES, MAX_APPLY_BYTES},
    v1::{ApplyLimitsRequest, ApplyLimitsResponse, Limit, limit_service_client::LimitServiceClient},
    words::Action,
};
use prost::Message;

use crate::{
    connection::{ClientArgs, explain},
    limit::{self, changes, file},
    output::printable,
};

/// Apart from 1, for an error, and 2, for a wrong flag.
const DIFFERED: u8 = 3;

#[derive(Clone, clap::Args)]
#[command(after_help = "Examples:
  fleetcap limit list --output yaml > limits.yaml
  fleetcap apply -f limits.yaml --prune --dry-run --exit-code")]
pub struct Args {
    /// Limits in YAML or JSON, or - for standard input. A setting that it leaves out is reset
    #[arg(short, long, value_name = "FILE")]
    pub file: PathBuf,
    /// Only show what would change
    #[arg(long)]
    dry_run: bool,
    /// Delete the limits that the file leaves out
    #[arg(long)]
    prune: bool,
    /// Exit with 3 if the limits differ from the file
    #[arg(long)]
    exit_code: bool,
    #[command(flatten)]
    pub client: ClientArgs,
}

pub async fn run(Args { file, dry_run, prune, exit_code, client }: Args) -> anyhow::Result<ExitCode> {
    client.output.refuse_yaml()?;
    let (places, limits): (Vec<_>, Vec<_>) = file::read(&file)?.into_iter().unzip();
    let request = ApplyLimitsRequest { limits, prune, dry_run };
    ensure!(
        request.encoded_len() <= MAX_APPLY_BYTES,
        "the limits in {} take more than {} MiB; split it",
        file.display(),
        MAX_APPLY_BYTES >> 20
    );
    let channel = client.server.connect().await?;
    limit::check_cluster_version(channel.clone(), &request.limits).await?;
    let mut service = LimitServiceClient::new(channel).max_decoding_message_size(MAX_APPLIED_BYTES);
    let before = if prune { limit::list(&mut service).await? } else { Vec::new() };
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
    let response = response.into_inner();
    warn_of_pruned_pods(&before, &response, dry_run);
    client.output.print(&response, |response| describe(response, places.len(), dry_run))?;
    Ok(if exit_code && !response.changes.is_empty() { DIFFERED.into() } else { ExitCode::SUCCESS })
}

fn warn_of_pruned_pods(before: &[Limit], response: &ApplyLimitsResponse, dry_run: bool) {
    let deleted: BTreeSet<_> = response
        .changes
        .iter()
        .filter(|change| change.is(Action::Deleted))
        .map(|change| &change.limit)
        .collect();
    let effect =
        if dry_run { "deleting it would have their calls refused" } else { "their calls are now refused" };
    for limit in before.iter().filter(|limit| limit.pods() > 0 && deleted.contains(&limit.name)) {
        eprintln!(
            "warning: {} is not in the file, but has live pods ({}); {effect}",
            printable(&limit.name),
            limit.pods()
        );
    }
}

fn describe(response: &ApplyLimitsResponse, in_file: usize, dry_run: bool) -> String {
    let mut lines = Vec::new();
    for change in &response.changes {
        lines.push(format!("{} {}", change.action, change.limit));
        lines.extend(change.fields.iter().map(|field| format!("  {}", changes::describe(field))));
    }
    let count = |action| response.changes.iter().filter(|change| change.is(action)).count();
    let [created, changed, deleted] = [Action::Created, Action::Changed, Action::Deleted].map(count);
    let (unchanged, remark) = (
        in_file.saturating_sub(created + changed),
        if dry_run { " (dry run: nothing was done)" } else { "" },
    );
    lines.push(format!(
        "{created} created, {changed} changed, {deleted} deleted, {unchanged} unchanged{remark}"
    ));
    lines.iter().map(|line| printable(line) + "\n").collect()
}
