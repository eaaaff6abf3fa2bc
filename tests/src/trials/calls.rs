//! The calls of a configuration, made in advance so that every limiter is offered the same ones.

use std::{sync::Arc, time::Duration};

use fastrand::Rng;
use fleetcap_proto::{Moment, SlotName};

use super::{Config, Spread};
use crate::{
    arrivals::{CallLength, exponential},
    sim::{Fate, Wait},
};

/// Times the mean. Without a bound, one call could decide a whole run.
const LONGEST_CALL: u32 = 100;

#[derive(Clone)]
pub struct Call {
    pub at: Duration,
    pub pod: usize,
    pub name: SlotName,
    pub length: Duration,
    pub wait: Wait,
}

/// Callers that each make one call after another. Their pod makes no other calls.
#[derive(Clone, Copy)]
pub struct Workers {
    pub pod: usize,
    pub count: usize,
    pub length: CallLength,
    pub wait: Wait,
}

impl Call {
    pub fn fate(&self, waited: Duration, admitted: bool) -> Fate {
        Fate {
            pod: self.pod,
            offered_at: Moment::ZERO + self.at,
            class: self.name.class.clone(),
            length: self.length,
            waited,
            admitted,
            may_queue: matches!(self.wait, Wait::Queue { .. }),
        }
    }
}

impl Workers {
    /// After a refusal.
    pub const RETRY_AFTER: Duration = Duration::from_millis(10);

    pub fn call(&self, at: Duration, random: &mut Rng) -> Call {
        Call {
            at,
            pod: self.pod,
            name: SlotName::default(),
            length: self.length.draw(random),
            wait: self.wait,
        }
    }
}

/// In order of arrival.
pub fn draw_calls(config: &Config, span: Duration) -> Vec<Call> {
    let mut random = Rng::with_seed(!config.seed);
    let gap = Duration::from_secs_f64(config.burst / config.rate());
    let classes: Vec<Arc<str>> = config.class_parts.iter().map(|(name, _)| name.as_str().into()).collect();
    let keys: Vec<Arc<str>> = (0..config.keys).map(|key| key.to_string().into()).collect();
    let (mut calls, mut at) = (Vec::new(), exponential(&mut random, gap));
    while at < span {
        let pod = pick_pod(config, at, &mut random);
        let name = SlotName {
            class: classes[usize::from(random.f64() >= config.class_parts[0].1)].clone(),
            key: keys.get(skewed(keys.len(), &mut random)).cloned().unwrap_or_default(),
        };
        loop {
            let length = config.length.draw(&mut random).min(LONGEST_CALL * config.length.mean());
            calls.push(Call { at, pod, name: name.clone(), length, wait: config.wait_of(pod) });
            if random.f64() < 1.0 / config.burst {
                break;
            }
        }
        at += exponential(&mut random, gap);
    }
    calls
}

fn pick_pod(config: &Config, at: Duration, random: &mut Rng) -> usize {
    let pods = config.round_trips.len();
    match config.spread {
        Spread::Skewed => skewed(pods, random),
        Spread::Moving(period) if random.f64() < 0.8 => {
            let hot = pods.div_ceil(5);
            (at.div_duration_f64(period) as usize * hot + random.usize(..hot)) % pods
        }
        Spread::Even | Spread::Moving(_) => random.usize(..pods),
    }
}

/// One of so many, the nth about 1/n as often as the first.
fn skewed(choices: usize, random: &mut Rng) -> usize {
    (((choices + 1) as f64).powf(random.f64()) as usize - 1).min(choices.saturating_sub(1))
}
