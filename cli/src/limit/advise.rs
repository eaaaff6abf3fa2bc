//! Shows the arithmetic behind a suggested cap.

use fleetcap_proto::{Rate, figures::percent, v1::AdviseLimitResponse};

use crate::output::{printable, to_std};

pub fn describe(advice: &AdviseLimitResponse) -> String {
    let limit = advice.limit.clone().unwrap_or_default();
    let window = humantime::format_duration(to_std(advice.window));
    let mut lines = vec![format!(
        "window     {window}: {} calls, of which {} were timed",
        advice.calls(),
        advice.timed_calls()
    )];
    if let Some(calls) = advice.suggested {
        let (needed, cap) = (advice.concurrency(), limit.cap_or_rate());
        let calls_needed = needed / advice.mean_cost.filter(|cost| *cost > 0.0).unwrap_or(1.0);
        let suggested = match limit.max_rate().parse::<Rate>() {
            Ok(rate) => {
                lines.push(format!(
                    "busiest    {calls_needed:.1} calls in one of the rate's windows and its margin"
                ));
                Rate { calls, ..rate }.to_string()
            }
            Err(_) => {
                lines.extend(littles_law(advice, calls_needed));
                calls.to_string()
            }
        };
        lines.extend(
            advice.mean_cost.map(|cost| {
                format!("cost       {calls_needed:.1} calls × {cost:.1} on average = {needed:.1}")
            }),
        );
        let times_cost = advice.mean_cost.map(|cost| format!(" × {cost:.1}")).unwrap_or_default();
        lines.extend([
            format!("headroom   2 × √{calls_needed:.1}{times_cost} = {:.1}", advice.headroom()),
            format!("suggested  {suggested} (the cap is {cap}), if the vendor allows so many"),
        ]);
        lines.extend(advice.load.map(|load| {
            let [at_cap, at_suggested] = [advice.refused_at_cap(), advice.refused_at_suggested()].map(percent);
            format!("refusals   {at_cap} at {cap} and {at_suggested} at {suggested}, for a load of {load:.1} and no queue")
        }));
    }
    lines.extend(advice.warnings.iter().map(|warning| format!("warning: {warning}")));
    lines.iter().map(|line| printable(line) + "\n").collect()
}

fn littles_law(advice: &AdviseLimitResponse, calls: f64) -> [String; 3] {
    let [p95, longest] = [advice.hold_p95, advice.hold_longest].map(|time| to_std(time).as_secs_f64());
    let last_minute = advice
        .recent_hold_p95
        .map(|time| format!("; {:.3} s at p95 in the last minute", to_std(Some(time)).as_secs_f64()));
    let rate = advice.peak_rate();
    [
        format!("rate       {rate:.1} calls/s in the busiest 10 s ({:.1} on average)", advice.mean_rate()),
        format!("hold time  {p95:.3} s at p95 ({longest:.3} s at most){}", last_minute.unwrap_or_default()),
        format!("in flight  {rate:.1} calls/s × {p95:.3} s = {calls:.1}, by Little's law"),
    ]
}
