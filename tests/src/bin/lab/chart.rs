//! Draws the share of calls that each limiter refused.

use std::fmt::Write;

use fleetcap_tests::arrivals::Workload;

const LIMITERS: [(&str, &str); 4] =
    [("ideal pool", "#999999"), ("static split", "#e69f00"), ("Redis", "#cc79a7"), ("fleetcap", "#0072b2")];
const ROW: usize = 18;
const PIXELS_PER_PERCENT: f64 = 5.0;

pub fn draw(workloads: &[(Workload, [f64; 4])]) -> String {
    let mut body =
        String::from("<text x=\"10\" y=\"22\" font-size=\"15\">Calls refused at 70% load</text>\n");
    let mut y = 2 * ROW;
    for (Workload { name, cap, pods, .. }, refusals) in workloads {
        y += ROW;
        writeln!(body, "<text x=\"10\" y=\"{y}\" font-weight=\"bold\">{name}: cap {cap}, {pods} pods</text>")
            .unwrap();
        for ((limiter, colour), refused) in LIMITERS.iter().zip(refusals) {
            y += ROW;
            let (top, width) = (y - 11, (refused * PIXELS_PER_PERCENT).max(1.0));
            let label_at = 116.0 + width;
            writeln!(body, "<text x=\"20\" y=\"{y}\">{limiter}</text><text x=\"{label_at:.0}\" y=\"{y}\">{refused:.2}%</text>").unwrap();
            writeln!(
                body,
                "<rect x=\"110\" y=\"{top}\" width=\"{width:.1}\" height=\"13\" fill=\"{colour}\"/>"
            )
            .unwrap();
        }
        y += ROW / 2;
    }
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"600\" height=\"{y}\" font-family=\"sans-serif\" font-size=\"12\">\n\
         <rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n{body}</svg>\n"
    )
}
