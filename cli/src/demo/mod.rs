//! `fleetcap demo`: the same load under one fleet-wide cap, and then under a bulkhead in each pod.

mod nodes;
pub mod pod;
pub mod vendor;

use std::{
    io::{self, Write},
    process::Stdio,
    time::Duration,
};

use anyhow::{bail, ensure};
use fleetcap_proto::v1::{SetLimitRequest, limit_service_client::LimitServiceClient};
use tokio::{
    process::Child,
    signal::unix::{SignalKind, signal},
    sync::mpsc,
    time::sleep,
};

use crate::{
    connection::{ServerArgs, explain},
    output::table,
    watch::{Picture, Screen, Update, follow},
};
use nodes::Nodes;
pub use nodes::free_address;
use vendor::Vendor;

const LIMIT: &str = "fraud-vendor";
const CAP: u32 = 50;
const PER_POD_LIMIT: usize = 20;
const WORKERS: usize = 30;
const CALL_MS: u64 = 200;
const STEP: Duration = Duration::from_secs(5);

struct Demo {
    pods: Vec<Child>,
    nodes: Nodes,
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
    let vendor = Vendor::start(([127, 0, 0, 1], 0).into()).await?;
    let mut demo = Demo { pods: Vec::new(), nodes: Nodes::plan()?, vendor };
    let outcome = tokio::select! {
        biased;
        () = stop => None,
        _ = hangup.recv() => None,
        outcome = demo.play(keep) => Some(outcome),
    };
    for pod in &mut demo.pods {
        let _ = pod.kill().await;
    }
    demo.nodes.kill_all().await;
    outcome.unwrap_or_else(|| if keep { Ok(()) } else { bail!("interrupted") })
}

impl Demo {
    async fn play(&mut self, keep: bool) -> anyhow::Result<()> {
        say(&format!("Starting three nodes, and a vendor that is licensed for {CAP} concurrent calls."))?;
        // A follower's, since the leader is about to be killed.
        let follower = (self.nodes.start().await? + 1) % self.nodes.http.len();
        let dashboard = format!("The dashboard is at http://{}/#{LIMIT}", self.nodes.http[follower]);
        say(&dashboard)?;
        let request = SetLimitRequest { name: LIMIT.into(), max_concurrent: Some(CAP), ..Default::default() };
        LimitServiceClient::new(self.nodes.connect().await?).set_limit(request).await.map_err(explain)?;
        let updates = follow(ServerArgs::at(self.nodes.grpc.to_vec()), None);
        let mut display =
            Display { footer: dashboard, updates, picture: Picture::new(None), screen: Screen::new() };

        self.scale(2, None).await?;
        display.show(&format!("2 pods, each wanting {WORKERS} calls at once"), &self.vendor).await?;
        self.scale(10, None).await?;
        display.show("Scaling out to 10 pods", &self.vendor).await?;
        let leader = self.nodes.leader().await?;
        self.nodes.kill(leader).await;
        display.show(&format!("Killing the leader, node {}", leader + 1), &self.vendor).await?;
        self.nodes.start().await?;
        self.scale(3, None).await?;
        display.show("Scaling in to 3 pods", &self.vendor).await?;
        self.scale(0, None).await?;
        let peak = self.take_peak();

        say(&format!("\nThe same load again, with a bulkhead of {PER_POD_LIMIT} in each pod instead."))?;
        ensure!(self.vendor.counts.lock().completed > 0, "no call reached the vendor");
        for pods in [2, 10, 3, 0] {
            self.scale(pods, Some(PER_POD_LIMIT)).await?;
            sleep(if pods > 0 { STEP / 3 } else { Duration::ZERO }).await;
        }
        let rows = [
            [format!("a bulkhead of {PER_POD_LIMIT} in each pod"), self.take_peak().to_string()],
            [format!("fleetcap, with a cap of {CAP}"), peak.to_string()],
        ];
        say(&format!("\n{}", table(["LIMITER", "PEAK AT THE VENDOR"], rows).trim_end()))?;
        ensure!(peak <= CAP, "the cap broke: the vendor saw {peak} calls at once");
        if keep {
            for pods in [2, 5, 10, 10, 3].into_iter().cycle() {
                self.scale(pods, None).await?;
                display.show(&format!("{pods} pods, until Ctrl-C"), &self.vendor).await?;
                ensure!(self.vendor.counts.lock().peak <= CAP, "the cap broke");
            }
        }
        Ok(())
    }

    fn take_peak(&self) -> u32 {
        std::mem::take(&mut self.vendor.counts.lock().peak)
    }

    async fn scale(&mut self, pods: usize, local_limit: Option<usize>) -> anyhow::Result<()> {
        for number in self.pods.len() + 1..=pods {
            let mut command = nodes::fleetcap("demo-pod")?;
            command.args([
                format!("--name=pod-{number}"),
                format!("--server={}", ServerArgs::at(self.nodes.grpc.to_vec()).list()),
                format!("--limit={LIMIT}"),
                format!("--vendor={}", self.vendor.address),
                format!("--workers={WORKERS}"),
                format!("--call-ms={CALL_MS}"),
            ]);
            command.args(local_limit.map(|permits| format!("--local-limit={permits}")));
            self.pods.push(command.stdin(Stdio::piped()).spawn()?);
        }
        self.pods[pods..].iter_mut().for_each(|pod| drop(pod.stdin.take()));
        for pod in &mut self.pods[pods..] {
            ensure!(pod.wait().await?.success(), "a pod failed");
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
                let (now, most) = {
                    let counts = vendor.counts.lock();
                    (counts.in_flight(), counts.peak)
                };
                let seen = format!("The vendor counts {now} calls now, and {most} at most.");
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
