//! Measurements as people read them, spelt alike by the leader and the command line.

use std::time::Duration;

use crate::v1::Activity;

pub fn time(time: Duration) -> String {
    match time.as_secs_f64() {
        seconds @ ..0.9995 => format!("{} ms", number(1e3 * seconds)),
        seconds => format!("{} s", number(seconds)),
    }
}

/// `part` is from 0 to 1.
pub fn percent(part: f64) -> String {
    format!("{}%", number(100.0 * part))
}

/// With at least two digits, unless it is whole or under a tenth.
pub fn number(number: f64) -> String {
    let scale = if number >= 10.0 {
        1.0
    } else if number >= 1.0 {
        10.0
    } else {
        100.0
    };
    ((number * scale).round() / scale).to_string()
}

impl Activity {
    /// Of the calls that were offered, from 0 to 1.
    pub fn part_of_offered(&self, calls: u32) -> f64 {
        part(calls, [self.admitted(), self.refused()])
    }

    /// Of the calls whose outcome is known, from 0 to 1.
    pub fn part_of_ended(&self, calls: u32) -> f64 {
        part(calls, [self.ok(), self.pushed_back(), self.failed(), self.timed_out()])
    }
}

fn part<const N: usize>(calls: u32, all: [u32; N]) -> f64 {
    f64::from(calls) / all.map(f64::from).iter().sum::<f64>().max(calls.into()).max(1.0)
}
