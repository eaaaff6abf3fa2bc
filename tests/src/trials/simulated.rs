//! Offers a configuration's calls to the shipped code, in the simulator.

use std::time::Duration;

use fleetcap_control_plane::state::Settings;
use fleetcap_proto::Moment;

use super::{Call, Config, Run, WARM_UP_PART, Workers};
use crate::sim::{Fate, Setup, World, secs};

pub fn simulate(config: &Config, calls: &[Call], workers: &[Workers], span: Duration) -> Run {
    let mut world = World::new(Setup { seed: config.seed, disk_write: config.sync, ..Setup::default() });
    world.run_for(secs(4));
    let max_concurrent = if config.window.is_some() { 0 } else { config.settings.max_concurrent };
    world.set(0, Settings { max_concurrent, max_rate: config.max_rate(), ..config.settings.clone() }.into());
    for &round_trip in &config.round_trips {
        let pod = world.add_pod();
        world.pods[pod].round_trip = round_trip;
        world.pods[pod].capabilities.take_if(|_| config.has_old_agents);
    }
    world.run_for(secs(2));
    world.tally.clear();
    world.fates = Some(Vec::with_capacity(calls.len()));

    let mut offers = Offers { start: world.now, world, workers, made: 0, seen: 0 };
    for group in workers {
        (0..group.count).for_each(|_| offers.call_by(group, offers.start));
    }
    let warm_at = span.mul_f64(WARM_UP_PART);
    let (warming, scored) = calls.split_at(calls.partition_point(|call| call.at < warm_at));
    offers.run(warming, warm_at);
    let warm_index = offers.world.committed_index();
    offers.run(scored, span);

    let Offers { mut world, start, made, .. } = offers;
    let messages = [world.count("permit message"), world.count("upkeep message")];
    world.expect("every call's outcome", secs(100_000), |world| fates(world).len() == made);
    let from_start = |fate: Fate| Fate { offered_at: Moment::ZERO + fate.offered_at.since(start), ..fate };
    let commits = world.committed_index() - warm_index;
    Run { fates: world.fates.into_iter().flatten().map(from_start).collect(), messages, commits }
}

struct Offers<'a> {
    world: World,
    start: Moment,
    workers: &'a [Workers],
    made: usize,
    /// How many fates the workers have acted on.
    seen: usize,
}

impl Offers<'_> {
    fn run(&mut self, calls: &[Call], until: Duration) {
        for call in calls {
            self.pass(call.at);
            self.world.offer_named(call.pod, call.name.clone(), call.length, call.wait);
            self.made += 1;
        }
        self.pass(until);
    }

    /// Meanwhile, a worker whose call has its outcome plans its next.
    fn pass(&mut self, until: Duration) {
        loop {
            let (left, seen) = ((self.start + until).since(self.world.now), self.seen);
            if self.world.run_until(left, |world| fates(world).len() > seen).is_none() {
                return;
            }
            let fate = &fates(&self.world)[seen];
            let pause = if fate.admitted { fate.length } else { Workers::RETRY_AFTER };
            if let Some(group) = self.workers.iter().find(|group| group.pod == fate.pod) {
                // Just after its release, as a real worker is.
                self.call_by(group, self.world.now + pause + Duration::from_micros(1));
            }
            self.seen += 1;
        }
    }

    fn call_by(&mut self, group: &Workers, at: Moment) {
        let call = group.call(Duration::ZERO, &mut self.world.random);
        self.world.offer_at(at, call.pod, 0, call.length, call.wait);
        self.made += 1;
    }
}

fn fates(world: &World) -> &[Fate] {
    world.fates.as_deref().unwrap_or_default()
}
