//! Shows the arithmetic behind a suggested cap.

use fleetcap_proto::{figures::percent, v1::AdviseLimitResponse};

use crate::output::{printable, to_std};

pub fn describe(advice: &AdviseLimitResponse) -> String {
    let limit = advice.limit.clone().unwrap_or_default();
    let (window, rate) = (humantime::format_duration(to_std(advice.window)), advice.peak_rate());
    let mut lines = vec![format!(
        "window     {window}: {} calls, of which {} were timed",
        advice.calls(),
        advice.timed_calls()
    )];
    if let Some(suggested) = advice.suggested {
        let (p95, longest) =
            (to_std(advice.hold_p95).as_secs_f64(), to_std(advice.hold_longest).as_secs_f64());
        let (concurrency, headroom) = (advice.concurrency(), advice.headroom());
        let last_minute = advice
            .recent_hold_p95
            .map(|time| format!("; {:.3} s at p95 in the last minute", to_std(Some(time)).as_secs_f64()));
        lines.extend([
            format!(
                "rate       {rate:.1} calls/s in the busiest 10 s ({:.1} on average)",
                advice.mean_rate()
            ),
            format!(
                "hold time  {p95:.3} s at p95 ({longest:.3} s at most){}",
                last_minute.unwrap_or_default()
            ),
            format!("in flight  {rate:.1} calls/s × {p95:.3} s = {concurrency:.1}, by Little's law"),
            format!("headroom   2 × √{concurrency:.1} = {headroom:.1}"),
            format!(
                "suggested  {suggested} (the cap is {}), if the vendor allows so many",
                limit.max_concurrent()
            ),
        ]);
        lines.extend(advice.load.map(|load| {
            let [at_cap, at_suggested] = [advice.refused_at_cap(), advice.refused_at_suggested()].map(percent);
            let cap = limit.max_concurrent();
            format!("refusals   {at_cap} at {cap} and {at_suggested} at {suggested}, for a load of {load:.1} and no queue")
        }));
    }
    lines.extend(advice.warnings.iter().map(|warning| format!("warning: {warning}")));
    lines.iter().map(|line| printable(line) + "\n").collect()
}
