//! A number of calls in a window of time, and how people spell it.

use std::{fmt, str::FromStr, time::Duration};

use crate::bounds::{LONGEST_WINDOW, MAX_RATE, SHORTEST_WINDOW};

/// Words that may follow the number, as in nginx's `10r/s`.
const WORDS_FOR_CALLS: [&str; 7] = ["", "r", "req", "request", "requests", "call", "calls"];
const LEAST_DEFAULT_MARGIN: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rate {
    pub calls: u32,
    pub window: Duration,
}

/// How long a spent permit cools.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    pub length: Duration,
    /// For clocks, and for calls that take unequal times to reach the vendor.
    pub margin: Duration,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadRate {
    #[error("use CALLS/WINDOW, such as 120/1m or 10/s")]
    NoWindow,
    #[error("use a whole number of calls from 0 to {MAX_RATE}, with no separators, such as 90000/1m")]
    Calls,
    #[error("the window needs a unit of s, m or h, such as 120/1m")]
    Unit,
    #[error("M could mean minutes or months; write m for minutes")]
    MinutesOrMonths,
    #[error("use a window of at least 1s, in whole milliseconds")]
    TooShort,
    #[error("a window is at most 1h; fleetcap does not keep a daily or monthly quota")]
    Quota,
}

impl Window {
    /// With no margin given: 2% of the window, and at least 50 ms.
    pub fn new(length: Duration, margin: Option<Duration>) -> Self {
        let default = Duration::from_millis(length.as_millis().div_ceil(50) as u64).max(LEAST_DEFAULT_MARGIN);
        Self { length, margin: margin.unwrap_or(default) }
    }

    pub fn cooling(self) -> Duration {
        self.length + self.margin
    }
}

impl FromStr for Rate {
    type Err = BadRate;

    fn from_str(text: &str) -> Result<Self, BadRate> {
        let (calls, window) = text.split_once('/').or(text.split_once(" per ")).ok_or(BadRate::NoWindow)?;
        Ok(Self { calls: parse_calls(calls.trim())?, window: parse_window(window.trim())? })
    }
}

fn parse_calls(text: &str) -> Result<u32, BadRate> {
    let (digits, word) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let is_calls = WORDS_FOR_CALLS.iter().any(|known| known.eq_ignore_ascii_case(word.trim()));
    digits.parse().ok().filter(|calls| is_calls && *calls <= MAX_RATE).ok_or(BadRate::Calls)
}

fn parse_window(text: &str) -> Result<Duration, BadRate> {
    if text.split(|c: char| !c.is_alphabetic()).any(|unit| unit == "M") {
        return Err(BadRate::MinutesOrMonths);
    }
    let one = if text.starts_with(char::is_alphabetic) { "1" } else { "" };
    match humantime::parse_duration(&format!("{one}{}", text.to_lowercase())).or(Err(BadRate::Unit))? {
        window if window > LONGEST_WINDOW => Err(BadRate::Quota),
        window if window < SHORTEST_WINDOW || window.subsec_nanos() % 1_000_000 > 0 => Err(BadRate::TooShort),
        window => Ok(window),
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let millis = self.window.as_millis();
        let units = [(3_600_000, "h"), (60_000, "m"), (1_000, "s")];
        let (size, unit) =
            units.into_iter().find(|(size, _)| millis.is_multiple_of(*size)).unwrap_or((1, "ms"));
        write!(f, "{}/{}{unit}", self.calls, millis / size)
    }
}

#[test]
fn a_rate_is_read_as_people_spell_it_or_the_error_says_why_not() {
    let per_minute =
        ["120/1m", "120/m", "120/min", " 120 / 1 minute ", "120/60s", "120 per minute", "120r/m"];
    for text in per_minute.into_iter().chain(["120/Minute", "120 requests/MIN", "120\u{a0}/\u{a0}min"]) {
        assert_eq!(text.parse::<Rate>().unwrap().to_string(), "120/1m", "{text}");
    }
    for (text, shown) in [("10/s", "10/1s"), ("0/hour", "0/1h"), ("5/1m30s", "5/90s"), ("3/1.5s", "3/1500ms")]
    {
        let rate: Rate = text.parse().unwrap();
        assert_eq!((rate.to_string().as_str(), shown.parse()), (shown, Ok(rate)));
    }
    for (texts, problem) in [
        (&["120", "", "120rpm"][..], BadRate::NoWindow),
        (&["/m", "-1/m", "1.5/s", "90,000/m", "90k/m", "100000001/m", "9 tokens/m"], BadRate::Calls),
        (&["120/60", "120/", "120/m/s", "120/-1m"], BadRate::Unit),
        (&["120/M", "120/1M"], BadRate::MinutesOrMonths),
        (&["1/ms", "1/999ms", "1/0s", "1/1s 1us"], BadRate::TooShort),
        (&["1000/day", "1000/d", "1000/24h", "1/61m", "1000 per month"], BadRate::Quota),
    ] {
        texts.iter().for_each(|text| assert_eq!(text.parse::<Rate>().as_ref(), Err(&problem), "{text}"));
    }
}
