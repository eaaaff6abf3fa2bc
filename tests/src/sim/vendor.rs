//! What the vendor answers. By default it takes every call.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use fastrand::Rng;
use fleetcap_agent::pool::Mishap;
use fleetcap_proto::{Moment, Rate};

#[derive(Clone, Default)]
pub struct Vendor {
    /// It turns away a call that finds so many at work.
    pub real_cap: Option<u32>,
    /// And one that comes when it has taken so many in that much time.
    pub real_rate: Option<Rate>,
    /// And this part of all calls, whatever its load.
    pub flakiness: f64,
    /// And the next so many, of one key if that is given, with this wait.
    pub waits: (u32, Option<Arc<str>>, Duration),
    /// How long it takes to turn a call away.
    pub answer_time: Duration,
    /// A call that it has no room for gets no answer in that time, in place of a refusal.
    pub is_silent: bool,
    /// Its real cap is on the sum of the calls' costs.
    pub counts_cost: bool,

    pub at_work: u32,
    pub taken: u64,
    pub taken_in_window: VecDeque<Moment>,
    pub turned_away: u64,
    /// When each call came, with its pod and its key, if that is wanted.
    pub arrivals: Option<Vec<(Moment, usize, Arc<str>)>>,
    /// When a pod last heard of a wait.
    pub wait_heard_at: Option<Moment>,
}

impl Vendor {
    pub(super) fn weight(&self, cost: u32) -> u32 {
        if self.counts_cost { cost } else { 1 }
    }

    /// `None` if it takes the call.
    pub(super) fn answer(
        &mut self,
        now: Moment,
        pod: usize,
        key: &Arc<str>,
        cost: u32,
        random: &mut Rng,
    ) -> Option<Mishap> {
        if let Some(arrivals) = &mut self.arrivals {
            arrivals.push((now, pod, key.clone()));
        }
        let window = self.real_rate.map_or(Duration::ZERO, |rate| rate.window);
        while self.taken_in_window.pop_front_if(|at| now >= *at + window).is_some() {}
        let is_full = self.real_cap.is_some_and(|cap| self.at_work + self.weight(cost) > cap)
            || self.real_rate.is_some_and(|rate| self.taken_in_window.len() >= rate.calls as usize);
        let mishap = match &mut self.waits {
            (left @ 1.., only, wait) if only.as_ref().is_none_or(|only| only == key) => {
                *left -= 1;
                Mishap::PushedBack(*wait)
            }
            _ if is_full && self.is_silent => Mishap::TimedOut { is_signal: true, is_abandoned: true },
            _ if is_full || (self.flakiness > 0.0 && random.f64() < self.flakiness) => {
                Mishap::PushedBack(Duration::ZERO)
            }
            _ => {
                self.at_work += self.weight(cost);
                self.taken += 1;
                self.taken_in_window.push_back(now);
                return None;
            }
        };
        self.turned_away += 1;
        Some(mishap)
    }
}
