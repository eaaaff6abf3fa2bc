//! Thousands of real agents, each with a connection of its own, in processes that the lab starts.
//!
//! Each line on such a process's standard input is answered with how many leases its agents have had, and how many of
//! those have lapsed at some time. It ends with that input.

use std::{collections::BTreeSet, path::PathBuf, process::Stdio, time::Duration};

use fleetcap_agent::{
    clock::{Clock, SystemClock},
    link::Link,
};
use fleetcap_tests::real::{Cluster, Process};
use fleetcap_transport::{Address, CredentialSources};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines, stdin},
    process::{Child, ChildStdout},
    time::{MissedTickBehavior, interval},
};

/// Leaves room under the usual limit on open files.
const AGENTS_PER_PROCESS: usize = 13_000;
const TICK: Duration = Duration::from_millis(100);
const STARTS_PER_TICK: usize = 40;

#[derive(clap::Args)]
pub struct Args {
    servers: String,
    first: usize,
    end: usize,
    limits: usize,
    limits_each: usize,
    tls_ca: Option<PathBuf>,
}

pub struct Agents(Vec<(Child, Lines<BufReader<ChildStdout>>)>);

impl Agents {
    /// Each uses `limits_each` of the limits named `0` and up, in turn.
    pub fn start(
        cluster: &Cluster,
        count: usize,
        limits: usize,
        limits_each: usize,
        tls_ca: Option<PathBuf>,
    ) -> Self {
        // Spelt unlike the leader's own address, so that each stays with the node that it dials, as behind a Service.
        let servers = cluster.servers().replace(':', ":0");
        let start = |first: usize| {
            let mut command = Process::command(&crate::program());
            let numbers =
                [first, count.min(first + AGENTS_PER_PROCESS), limits, limits_each].map(|it| it.to_string());
            command.args(["agents", &servers]).args(numbers).args(&tls_ca);
            let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
            let answers = BufReader::new(child.stdout.take().unwrap()).lines();
            (child, answers)
        };
        Self((0..count).step_by(AGENTS_PER_PROCESS).map(start).collect())
    }

    /// How many leases they have had, and how many have lapsed.
    pub async fn count(&mut self) -> [usize; 2] {
        let mut total = [0; 2];
        for (child, answers) in &mut self.0 {
            child.stdin.as_mut().unwrap().write_all(b"\n").await.unwrap();
            let counts: [usize; 2] =
                serde_json::from_str(&answers.next_line().await.unwrap().unwrap()).unwrap();
            total = [total[0] + counts[0], total[1] + counts[1]];
        }
        total
    }
}

pub async fn run(Args { servers, first, end, limits, limits_each, tls_ca }: Args) {
    let credentials = CredentialSources { tls_ca, ..Default::default() }.load().unwrap();
    let (servers, mut unstarted) = (Address::parse_list(&servers).unwrap(), first..end);
    let (mut handles, mut groups) = (Vec::new(), Vec::new());
    let (mut leased, mut lapsed) = (BTreeSet::new(), BTreeSet::new());
    let (mut questions, mut ticks) = (BufReader::new(stdin()).lines(), interval(TICK));
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            _ = ticks.tick() => {}
            question = questions.next_line() => match question.unwrap() {
                Some(_) => println!("{:?}", [leased.len(), lapsed.len()]),
                None => return,
            },
        }
        // Opening many leases is more work than this one thread could do for many agents at once.
        let is_keeping_up = limits_each == 1 || groups.len() <= leased.len() + limits_each;
        for agent in
            unstarted.by_ref().take(if is_keeping_up { STARTS_PER_TICK.div_ceil(limits_each) } else { 0 })
        {
            let (link, handle) = Link::new(
                servers.clone(),
                credentials.clone(),
                agent.to_string(),
                String::new(),
                TICK,
                Default::default(),
            );
            let names =
                (agent..agent + limits_each).map(|limit| (limit % limits).to_string().parse().unwrap());
            groups.extend(names.map(|name| handle.add_limit(name)));
            handles.push(handle);
            tokio::spawn(link.run());
        }
        let now = SystemClock.now();
        for (lease, group) in groups.iter().enumerate() {
            match group.guard.check(now) {
                Ok(()) if leased.len() < groups.len() => _ = leased.insert(lease),
                Err(_) if leased.contains(&lease) => _ = lapsed.insert(lease),
                _ => {}
            }
        }
    }
}
