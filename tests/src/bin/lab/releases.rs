//! The trials' configurations on real nodes, beside the first release.

use std::{
    path::{Path, PathBuf},
    process::{ExitCode, Stdio},
    time::Duration,
};

use fleetcap_proto::words::Fairness;
use fleetcap_tests::{
    real::{LIMIT, Process},
    sim::Wait,
    trials::{Call, Callers, Config, Figures, Run, draw_calls},
};
use tokio::io::AsyncWriteExt;

use crate::{
    real_trials,
    sdk_replay::Script,
    stage::{Stage, suits_real_time},
};

const EXTRA_REFUSED_POINTS: f64 = 1.0;
/// A run that misses is made again this many times longer, since the miss may be noise.
const LONGER: u32 = 4;

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    #[command(flatten)]
    trials: real_trials::Args,
    /// Make every caller one that only tries
    #[arg(long)]
    only_try: bool,
}

/// Points more refused than by the first release: with its agents on this build's nodes, and with this build alone.
type Excess = [f64; 2];

pub async fn run(Args { trials, only_try }: Args) -> ExitCode {
    let real_trials::Args { duration, configurations, first } = trials;
    let (old, mut all) = (build_first_release(), Vec::new());
    let suitable = (first..).map(Config::draw).filter(|it| suits_real_time(it, duration));
    for mut config in suitable.take(configurations) {
        // The first release has no other.
        config.settings.fairness = Fairness::Pods;
        if only_try {
            config.callers = Callers::All(Wait::Try);
        }
        println!("{config}");
        let mut excess = compare(&old, &config, duration).await;
        if excess.iter().any(|points| *points > EXTRA_REFUSED_POINTS) {
            excess = compare(&old, &config, LONGER * duration).await;
        }
        all.push(excess);
    }
    let mut missed = 0;
    for (column, name) in ["old agents", "new agents"].into_iter().enumerate() {
        let mut points: Vec<_> = all.iter().map(|excess| excess[column]).collect();
        points.sort_by(f64::total_cmp);
        let misses = points.iter().filter(|points| **points > EXTRA_REFUSED_POINTS).count();
        let [best, median, worst] = [0, points.len() / 2, points.len() - 1].map(|at| points[at]);
        println!(
            "{name}: points more refused: best {best:.2}, median {median:.2}, worst {worst:.2}, {misses} missed"
        );
        missed += misses;
    }
    ExitCode::from(u8::from(missed > 0))
}

/// All three run at the same time, so that they have the same noise.
async fn compare(old: &Path, config: &Config, span: Duration) -> Excess {
    let (calls, new) = (draw_calls(config, span), crate::program());
    let (old_node, old_agents) = (old.join("fleetcap"), old.join("sdk-replay"));
    let (released, mixed, ours) = tokio::join!(
        offer(&old_node, &old_agents, config, &calls),
        offer(&new, &old_agents, config, &calls),
        offer(&new, &new, config, &calls),
    );
    let [released, mixed, ours] =
        [released, mixed, ours].map(|run| Figures::of(&run, config.settings.max_concurrent, span).refused);
    let calls = calls.len();
    println!(
        "  of {calls} calls, refused: first release {released:.2}%, old agents {mixed:.2}%, new agents {ours:.2}%"
    );
    [mixed - released, ours - released]
}

async fn offer(node: &Path, agents: &Path, config: &Config, calls: &[Call]) -> Run {
    let stage = Stage::start(node, config).await;
    let mut command = Process::command(agents);
    let mut child = command.arg("sdk-replay").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let script = serde_json::to_vec(&script(&stage, config, calls)).unwrap();
    child.stdin.take().unwrap().write_all(&script).await.unwrap();
    let waits: Vec<Option<Duration>> =
        serde_json::from_slice(&child.wait_with_output().await.unwrap().stdout).unwrap();
    let fates =
        calls.iter().zip(waits).map(|(call, wait)| call.fate(wait.unwrap_or_default(), wait.is_some()));
    Run { fates: fates.collect(), messages: [0, 0], commits: 0 }
}

fn script(stage: &Stage, config: &Config, calls: &[Call]) -> Script {
    let queue = |pod| match config.wait_of(pod) {
        Wait::Queue { limit, max_wait } => Some((limit, max_wait)),
        Wait::Try | Wait::Borrow => None,
    };
    let pods = stage.servers.iter().enumerate().map(|(pod, server)| (server.to_string(), queue(pod)));
    let calls =
        calls.iter().map(|it| (it.at, it.pod, it.name.class.to_string(), it.name.key.to_string(), it.length));
    (LIMIT.into(), matches!(config.callers, Callers::All(Wait::Try)), pods.collect(), calls.collect())
}

fn build_first_release() -> PathBuf {
    let mut command = std::process::Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/build-release"));
    let built = command.arg("--optimised").stderr(Stdio::inherit()).output().unwrap();
    assert!(built.status.success(), "the first release did not build");
    String::from_utf8(built.stdout).unwrap().trim().into()
}
