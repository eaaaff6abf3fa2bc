//! Random fleets under `adapt`, against a vendor whose real cap moves, and against one that fails now and then.

use std::{fmt, time::Duration};

use fastrand::Rng;
use fleetcap_control_plane::state::Patch;
use fleetcap_proto::words::OnPushback;

use super::config::{between, seconds, whole};
use crate::{
    arrivals::CallLength,
    sim::{Load, Setup, Wait, World, millis, secs},
};

/// The vendor's real cap in each phase, for a limit of 50.
pub const REAL_CAPS: [u32; 5] = [50, 20, 35, 8, 50];
pub const MAX_TURNED_AWAY: f64 = 2.0;
pub const MIN_USED: f64 = 85.0;
pub const MAX_RECOVERY: Duration = secs(30);
pub const MIN_TARGET: f64 = 80.0;
pub const FLAKINESS: f64 = 0.01;
/// A phase lasts for so many calls one after another, and for at least this long.
const PHASE_CALLS: u32 = 150;
const SHORTEST_PHASE: Duration = secs(6);
const MAX_CALLS_PER_SECOND: f64 = 6_000.0;
const MAX_POD_SECONDS: f64 = 10_000.0;

#[derive(Clone, Debug)]
pub struct Config {
    pub seed: u64,
    pub cap: u32,
    pub pods: usize,
    pub length: CallLength,
    /// The calls that would be in flight with no cap, as a part of the cap.
    pub load: f64,
    pub wait: Wait,
    pub round_trip: Duration,
    /// How long the vendor takes to turn a call away.
    pub answer_time: Duration,
}

/// All but the time are percentages.
#[derive(Clone, Copy, Debug)]
pub struct Figures {
    pub turned_away: f64,
    /// Of the real cap, as the mean of the phases.
    pub used: f64,
    /// With calls of 200 ms, from the vendor's recovery to the lifting of the soft target.
    pub recovery: Duration,
    /// The lowest soft target beside a trickle of errors, as a part of the cap.
    pub lowest_target: f64,
}

impl Config {
    /// The round trip is at most a twentieth of a call, since a permit on the wire is of no use to any vendor.
    pub fn draw(seed: u64) -> Self {
        let random = &mut Rng::with_seed(seed.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        let any = || {
            let mean = seconds(random, 0.02, 20.0);
            let queue = Wait::Queue {
                limit: whole(random, 1, 100) as usize,
                max_wait: mean.mul_f64(between(random, 1.0, 20.0)),
            };
            Self {
                seed,
                cap: whole(random, 10, 500),
                pods: whole(random, 1, 100) as usize,
                length: [CallLength::Exponential, CallLength::Uniform, CallLength::Fixed][random.usize(..3)](
                    mean,
                ),
                load: between(random, 1.5, 3.0),
                wait: if random.bool() { queue } else { Wait::Borrow },
                round_trip: seconds(random, 0.000_2, 0.1).min(mean / 20),
                answer_time: seconds(random, 0.000_5, 0.1).min(mean),
            }
        };
        let is_feasible = |it: &Self| {
            it.rate() <= MAX_CALLS_PER_SECOND && it.phase().as_secs_f64() * it.pods as f64 <= MAX_POD_SECONDS
        };
        std::iter::repeat_with(any).find(is_feasible).unwrap()
    }

    /// Ten near pods that offer twice the cap of 50.
    pub fn plain(mean: Duration, wait: Wait) -> Self {
        let (round_trip, answer_time) = (Duration::from_micros(600), millis(1));
        Self {
            seed: 1,
            cap: 50,
            pods: 10,
            length: CallLength::Exponential(mean),
            load: 2.0,
            wait,
            round_trip,
            answer_time,
        }
    }

    /// Calls a second.
    pub fn rate(&self) -> f64 {
        self.load * f64::from(self.cap) / self.length.mean().as_secs_f64()
    }

    pub fn phase(&self) -> Duration {
        SHORTEST_PHASE.max(PHASE_CALLS * self.length.mean())
    }

    pub fn judge(&self) -> Figures {
        let (turned_away, used) = self.follow_real_cap();
        Figures { turned_away, used, recovery: self.recovery(), lowest_target: self.lowest_target(FLAKINESS) }
    }

    pub fn lowest_target(&self, flakiness: f64) -> f64 {
        let mut world = self.start();
        world.vendor.flakiness = flakiness;
        let targets = (0..1_000).map(|_| {
            world.run_for(self.phase() / 500);
            soft_target(&world).unwrap_or(self.cap)
        });
        100.0 * f64::from(targets.min().unwrap()) / f64::from(self.cap)
    }

    pub fn start(&self) -> World {
        let mut world = World::new(Setup { seed: self.seed, ..Setup::default() });
        world.run_for(secs(4));
        let patch = Patch {
            max_concurrent: Some(self.cap),
            on_pushback: Some(OnPushback::Adapt),
            ..Patch::default()
        };
        world.set(0, patch);
        world.vendor.answer_time = self.answer_time;
        let erlangs = self.load * f64::from(self.cap) / self.pods as f64;
        for _ in 0..self.pods {
            let pod = world.add_pod();
            world.pods[pod].round_trip = self.round_trip;
            world.set_load(pod, 0, Load { erlangs, length: self.length, wait: self.wait });
        }
        world
    }

    fn real_cap(&self, phase: usize) -> u32 {
        (REAL_CAPS[phase] * self.cap).div_ceil(REAL_CAPS[0])
    }

    /// How many calls are turned away, and how much of the real cap is used.
    pub fn follow_real_cap(&self) -> (f64, f64) {
        const READINGS: u32 = 1_000;
        let (mut world, mut used) = (self.start(), 0.0);
        for real_cap in (0..REAL_CAPS.len()).map(|phase| self.real_cap(phase)) {
            world.vendor.real_cap = Some(real_cap);
            for _ in 0..READINGS {
                world.run_for(self.phase() / READINGS);
                used += f64::from(world.vendor.at_work.min(real_cap)) / f64::from(real_cap * READINGS);
            }
        }
        let vendor = &world.vendor;
        (
            100.0 * vendor.turned_away as f64 / (vendor.turned_away + vendor.taken) as f64,
            100.0 * used / REAL_CAPS.len() as f64,
        )
    }

    fn recovery(&self) -> Duration {
        let (length, round_trip) = (CallLength::Exponential(millis(200)), self.round_trip.min(millis(10)));
        let mut world = Self { length, round_trip, ..self.clone() }.start();
        world.vendor.real_cap = Some(self.real_cap(3));
        // Anywhere between two probes.
        let time = secs(5) + millis(world.random.u64(..20_000));
        world.run_for(time);
        assert!(soft_target(&world).is_some_and(|target| target < self.cap / 2), "{self}");
        world.vendor.real_cap = None;
        world.expect("the recovery", secs(600), |world| soft_target(world).is_none())
    }
}

impl Figures {
    pub fn meet_targets(&self) -> bool {
        self.turned_away <= MAX_TURNED_AWAY
            && self.used >= MIN_USED
            && self.recovery <= MAX_RECOVERY
            && self.lowest_target > MIN_TARGET
    }
}

pub fn soft_target(world: &World) -> Option<u32> {
    world.reactions(0)?.0
}

impl fmt::Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { seed, cap, pods, length, load, wait, round_trip, answer_time } = self;
        write!(
            f,
            "seed {seed}: cap {cap}, {pods} pods, load {:.0}%, {length:.1?}, {wait:.1?}, ",
            100.0 * load
        )?;
        write!(f, "round trip {round_trip:.1?}, refusals in {answer_time:.1?}")
    }
}

impl fmt::Display for Figures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { turned_away, used, recovery, lowest_target } = self;
        write!(
            f,
            "{turned_away:.2}% turned away, {used:.1}% used, recovery in {recovery:.1?}, lowest target {lowest_target:.0}%"
        )
    }
}
