//! Learns how many calls a vendor fails whatever its load.
//!
//! Signals are such a trickle if they are as common after the target has fallen as they were before, and fewer calls end
//! well. A vendor that has too many calls would end as many well as before.

use fleetcap_proto::Moment;

/// The trickle's part of all calls, at least and at most.
const BOUNDS: [f64; 2] = [0.01, 0.15];
const SIGNALS_PER_SAMPLE: f64 = 12.0;
/// Two samples show a trickle if the second's target and its rate of good calls were this much lower, and their parts
/// are within this ratio.
const LOWER_TARGET: f64 = 0.76;
const LOWER_RATE: f64 = 0.85;
const ALIKE: f64 = 1.6;
/// A trickle that stops is forgotten over about so many calls.
const MEMORY_CALLS: f64 = 2_000.0;

#[derive(Default)]
pub struct Trickle {
    part: f64,
    /// The signals' part of all calls of late.
    recent: f64,
    reported_at: Option<Moment>,
    earlier: Option<Sample>,
    present: Option<Sample>,
}

#[derive(Clone, Copy)]
struct Sample {
    /// The target when it began.
    level: f64,
    began: Moment,
    ended: Moment,
    signals: f64,
    calls: f64,
}

impl Trickle {
    /// Of all calls.
    pub fn part(&self) -> f64 {
        self.part.max(BOUNDS[0])
    }

    pub fn note_report(&mut self, now: Moment, ok: u32, signals: u32, level: u32) {
        let (signals, calls) = (f64::from(signals), f64::from(ok) + f64::from(signals));
        self.recent += (signals - self.recent * calls) / (MEMORY_CALLS + calls);
        self.part = self.part.min(2.0 * self.recent);

        let present = self.present.get_or_insert(Sample {
            level: level.into(),
            began: self.reported_at.unwrap_or(now),
            ended: now,
            signals: 0.0,
            calls: 0.0,
        });
        (present.ended, self.reported_at) = (now, Some(now));
        present.signals += signals;
        present.calls += calls;
        let Some(sample) = self.present.take_if(|it| it.signals >= SIGNALS_PER_SAMPLE) else { return };
        let is_alike = |it: &Sample| (1.0 / ALIKE..ALIKE).contains(&(sample.part() / it.part()));
        match self.earlier.filter(|it| is_alike(it) && sample.level < it.level) {
            Some(earlier)
                if sample.level <= LOWER_TARGET * earlier.level
                    && sample.ok_rate() <= LOWER_RATE * earlier.ok_rate() =>
            {
                self.part = sample.part().min(earlier.part());
                (self.recent, self.earlier) = (self.part, None);
            }
            Some(_) => {}
            None => self.earlier = Some(sample).filter(|it| it.part() <= BOUNDS[1]),
        }
    }
}

impl Sample {
    fn part(self) -> f64 {
        self.signals / self.calls
    }

    fn ok_rate(self) -> f64 {
        (self.calls - self.signals) / self.ended.since(self.began).as_secs_f64()
    }
}
