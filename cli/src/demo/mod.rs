//! `fleetcap demo`: the same load under one fleet-wide cap, and then under a bulkhead in each pod.

pub mod pod;
pub mod processes;
pub mod vendor;

use std::{
    io::{self, Write},
    path::PathBuf,
    time::Duration,
};

use anyhow::{bail, ensure};
use fleetcap_proto::v1::{SetLimitRequest, limit_service_client::LimitServiceClient};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::mpsc,
    time::sleep,
};

pub use crate::serve::raise_open_file_limit;
use crate::{
    connection::{ServerArgs, explain},
    output::table,
    watch::{Picture, Screen, Update, follow},
};
use processes::{Cluster, Pod};
use vendor::{Counts, Vendor};

const LIMIT: &str = "fraud-vendor";
const CAP: u32 = 50;
const PER_POD_LIMIT: usize = 20;
const WORKERS: usize = 30;
const CALL_MS: u64 = 200;
const STEP: Duration = Duration::from_secs(5);

struct Demo {
    program: PathBuf,
    pods: Vec<Pod>,
    cluster: Cluster,
    vendor: Vendor,
}

struct Display {
    /// Under each drawing, since the start has soon scrolled away.
    footer: String,
    updates: mpsc::Receiver<Update>,
    picture: Picture,
    screen: Screen,
}

pub async fn run(keep: bool) -> anyhow::Result<()> {
    let (stop, mut hangup) = (crate::signals::stop_requested()?, signal(SignalKind::hangup())?);
    let program = std::env::current_exe()?;
    let cluster = Cluster::plan(&program, 3)?;
    let mut demo = Demo { program, pods: Vec::new(), cluster, vendor: Vendor::start().await? };
    let outcome = tokio::select! {
        biased;
        () = stop => None,
        _ = hangup.recv() => None,
        outcome = demo.play(keep) => Some(outcome),
    };
    for pod in &mut demo.pods {
        pod.process.kill().await;
    }
    demo.cluster.kill().await;
    outcome.unwrap_or_else(|| if keep { Ok(()) } else { bail!("interrupted") })
}

impl Demo {
    async fn play(&mut self, keep: bool) -> anyhow::Result<()> {
        say(&format!("Starting three nodes, and a vendor that is licensed for {CAP} concurrent calls."))?;
        // A follower's, since the leader is about to be killed.
        let follower = (self.cluster.start().await? + 1) % self.cluster.nodes.len();
        let dashboard = format!("The dashboard is at http://{}/#{LIMIT}", self.cluster.nodes[follower].http);
        say(&dashboard)?;
        let request = SetLimitRequest { name: LIMIT.into(), max_concurrent: Some(CAP), ..Default::default() };
        LimitServiceClient::new(self.cluster.connect().await?).set_limit(request).await.map_err(explain)?;
        let updates = follow(ServerArgs::at(self.cluster.addresses()), None);
        let mut display =
            Display { footer: dashboard, updates, picture: Picture::new(None), screen: Screen::new() };

        self.scale(2, None).await?;
        display.show(&format!("2 pods, each wanting {WORKERS} calls at once"), &self.vendor).await?;
        self.scale(10, None).await?;
        display.show("Scaling out to 10 pods", &self.vendor).await?;
        let leader = self.cluster.leader().await?;
        self.cluster.nodes[leader].kill().await;
        display
            .show(&format!("Killing the leader, node {}", self.cluster.nodes[leader].id), &self.vendor)
            .await?;
        self.cluster.start().await?;
        self.scale(3, None).await?;
        display.show("Scaling in to 3 pods", &self.vendor).await?;
        self.scale(0, None).await?;
        let Counts { peak, completed, .. } = self.vendor.counts();

        say(&format!("\nThe same load again, with a bulkhead of {PER_POD_LIMIT} in each pod instead."))?;
        self.vendor.reset_peak();
        for pods in [2, 10, 3, 0] {
            self.scale(pods, Some(PER_POD_LIMIT)).await?;
            sleep(if pods > 0 { STEP / 3 } else { Duration::ZERO }).await;
        }
        let rows = [
            [format!("a bulkhead of {PER_POD_LIMIT} in each pod"), self.vendor.counts().peak.to_string()],
            [format!("fleetcap, with a cap of {CAP}"), peak.to_string()],
        ];
        say(&format!("\n{}", table(["LIMITER", "PEAK AT THE VENDOR"], rows).trim_end()))?;
        ensure!(peak <= CAP, "the cap broke: the vendor saw {peak} calls at once");
        ensure!(completed > 0, "no call reached the vendor");
        if keep {
            self.vendor.reset_peak();
            for pods in [2, 5, 10, 10, 3].into_iter().cycle() {
                self.scale(pods, None).await?;
                display.show(&format!("{pods} pods, until Ctrl-C"), &self.vendor).await?;
                ensure!(self.vendor.counts().peak <= CAP, "the cap broke");
            }
        }
        Ok(())
    }

    async fn scale(&mut self, pods: usize, local_limit: Option<usize>) -> anyhow::Result<()> {
        for number in self.pods.len() + 1..=pods {
            let args = pod::Args {
                name: format!("pod-{number}"),
                server: self.cluster.servers(),
                limit: LIMIT.into(),
                vendor: self.vendor.address(),
                workers: WORKERS,
                call_ms: CALL_MS,
                local_limit,
            };
            self.pods.push(Pod::start(&self.program, args)?);
        }
        self.pods[pods..].iter_mut().for_each(Pod::dismiss);
        for pod in &mut self.pods[pods..] {
            if !pod.process.wait().await?.success() {
                bail!("{} failed", pod.name);
            }
        }
        self.pods.truncate(pods);
        Ok(())
    }
}

impl Display {
    /// Follows the leases for one step: live on a terminal, and otherwise as they end up.
    async fn show(&mut self, title: &str, vendor: &Vendor) -> anyhow::Result<()> {
        say(&format!("\n== {title}"))?;
        let mut step = std::pin::pin!(sleep(STEP));
        while !step.is_elapsed() {
            tokio::select! {
                Some(update) = self.updates.recv() => self.picture.update(update),
                () = &mut step => {}
            }
            if self.screen.is_live() || step.is_elapsed() {
                let counts = vendor.counts();
                let seen =
                    format!("The vendor counts {} calls now, and {} at most.", counts.in_flight, counts.peak);
                self.screen.draw(
                    &(self.picture.render(self.screen.rows().saturating_sub(3))
                        + &seen
                        + "\n"
                        + &self.footer),
                )?;
            }
        }
        self.screen.keep();
        Ok(())
    }
}

fn say(text: &str) -> io::Result<()> {
    writeln!(io::stdout(), "{text}")
}
