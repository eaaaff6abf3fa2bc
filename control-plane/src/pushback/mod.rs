//! One limit's reactions to what its vendor tells the pods: pauses, and a soft target.
//!
//! Both act only as soft caps in the ledger, which can make grants rarer and nothing else. They write nothing to the
//! log. After an election the pods repeat them to the new leader.

mod evidence;
mod pauses;
mod target;
mod trickle;

use std::{sync::Arc, time::Duration};

use fleetcap_proto::{Moment, Window, v1, words::OnPushback};

pub use pauses::Pauses;
use target::SoftTarget;

use crate::{ledger::Ledger, state::Settings};

#[derive(Default)]
pub struct Reactions {
    pauses: Option<Pauses>,
    target: Option<SoftTarget>,
    /// Keys whose soft cap must be lifted, since the limit takes pauses no longer.
    unpaused_keys: Vec<Arc<str>>,
}

/// What the leader knows of a limit's use.
#[derive(Clone, Copy)]
pub struct Fleet {
    pub demand: f64,
    pub leases: usize,
}

impl Reactions {
    pub fn configure(&mut self, now: Moment, settings: &Settings) {
        if settings.reaction() == OnPushback::Ignore {
            self.unpaused_keys.extend(self.pauses.take().iter().flat_map(Pauses::keys));
        } else {
            self.pauses.get_or_insert_default().set_longest(now, settings.max_pause);
        }
        if settings.reaction() == OnPushback::Adapt {
            let window = settings.window().map_or(Duration::ZERO, Window::cooling);
            self.target.get_or_insert_default().set_bounds(settings.min_concurrent, settings.cap(), window);
        } else {
            self.target = None;
        }
    }

    /// `held` is how many permits the pods have.
    pub fn handle(&mut self, now: Moment, pushback: &v1::Pushback, held: u32) {
        if let Some(pauses) = &mut self.pauses {
            pushback.pauses.iter().for_each(|pause| pauses.hear(now, pause));
        }
        if let Some(target) = &mut self.target {
            pushback.soft_target.inspect(|level| target.inherit(now, *level));
            for signal in &pushback.signals {
                target.handle_signal(now, now - Duration::from_micros(signal.age_us), signal.ok_before, held);
            }
        }
    }

    pub fn handle_report(&mut self, now: Moment, calls: &v1::Calls, held: u32) {
        if let Some(target) = &mut self.target {
            target.note_costs(calls.admitted, calls.admitted_cost);
            target.handle_report(now, calls.ok, calls.signals, held);
        }
    }

    pub fn resume(&mut self, now: Moment) {
        self.pauses.iter_mut().for_each(|pauses| pauses.resume(now));
    }

    /// Brings the ledger's soft caps up to date, and gives the keys whose own has changed.
    pub fn act(&mut self, now: Moment, fleet: Fleet, ledger: &mut Ledger) -> Vec<Arc<str>> {
        self.target
            .iter_mut()
            .for_each(|target| target.act(now, fleet.demand, ledger.sums().total().attached()));
        let mut keys = std::mem::take(&mut self.unpaused_keys);
        keys.extend(self.pauses.iter_mut().flat_map(|pauses| pauses.act(now)));
        let usual = self.soft_target().unwrap_or(ledger.sums().total().cap());
        let during_pause = |key: Option<&Arc<str>>, most| self.pauses.as_ref()?.allows(now, key, most);
        ledger.set_soft_cap(during_pause(None, usual).or(self.soft_target()));
        for key in &keys {
            ledger.set_soft_cap_of_key(key, during_pause(Some(key), ledger.sums().key_cap(key).min(usual)));
        }
        keys
    }

    /// What every pod must be told now.
    pub fn take_news(&mut self, now: Moment, fleet: Fleet) -> Option<v1::Paused> {
        self.pauses.as_mut()?.take_news(now, fleet.leases)
    }

    pub fn next_timeout(&self) -> Moment {
        let pauses = self.pauses.as_ref().map_or(Moment::NEVER, Pauses::next_timeout);
        pauses.min(self.target.as_ref().map_or(Moment::NEVER, SoftTarget::next_timeout))
    }

    /// `None` while the vendor takes the whole cap.
    pub fn soft_target(&self) -> Option<u32> {
        self.target.as_ref()?.level()
    }

    pub fn pauses(&self) -> Option<&Pauses> {
        self.pauses.as_ref()
    }

    /// Whether it knows something that must outlast the limit's last lease, for the next pod to come.
    pub fn is_in_force(&self) -> bool {
        self.soft_target().is_some() || self.pauses.as_ref().is_some_and(|pauses| !pauses.is_empty())
    }
}
