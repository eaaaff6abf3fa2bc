//! Prints tables for people, and JSON for programs.

use std::{
    io::{self, Write},
    time::Duration,
};

use fleetcap_control_plane::json::reflect;
use tabwriter::TabWriter;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    Table,
    Json,
    /// Only for `limit list`: a file that `apply` takes
    Yaml,
}

impl Format {
    /// Call it before anything is changed.
    pub fn refuse_yaml(self) -> anyhow::Result<()> {
        anyhow::ensure!(self != Self::Yaml, "--output yaml is only for `fleetcap limit list`");
        Ok(())
    }

    pub fn print<M: prost::Name>(self, message: &M, table: impl FnOnce(&M) -> String) -> anyhow::Result<()> {
        let text = match self {
            Self::Table => table(message),
            Self::Yaml => return self.refuse_yaml(),
            Self::Json => serde_json::to_string_pretty(&reflect(message))? + "\n",
        };
        Ok(io::stdout().write_all(text.as_bytes())?)
    }
}

/// Every cell is made [`printable`].
pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let mut writer = TabWriter::new(Vec::new()).minwidth(0);
    let lines = rows.into_iter().map(|row| row.map(|cell| printable(&cell)).join("\t"));
    for line in [header.join("\t")].into_iter().chain(lines) {
        writeln!(writer, "{line}").expect("writing to memory cannot fail");
    }
    let aligned = writer.into_inner().expect("writing to memory cannot fail");
    String::from_utf8_lossy(&aligned).lines().map(|line| format!("{}\n", line.trim_end())).collect()
}

/// Pod names are other people's text, and must not steer the terminal.
pub fn printable(text: &str) -> String {
    let show = |c: char| if "\"'\\".contains(c) { c.to_string() } else { c.escape_debug().to_string() };
    text.chars().map(show).collect()
}

/// Prints one [`printable`] line.
pub fn say(line: &str) -> anyhow::Result<()> {
    Ok(writeln!(io::stdout(), "{}", printable(line))?)
}

/// Leaves out the middle of a message that repeats a huge value. Its start says where, and its end says why.
pub fn shortened(message: &str) -> String {
    const MAX_BYTES: usize = 2_000;
    const KEPT_BYTES: usize = 300;
    if message.len() <= MAX_BYTES {
        return message.into();
    }
    let [start, end] = [KEPT_BYTES, message.len() - KEPT_BYTES].map(|at| message.floor_char_boundary(at));
    format!("{}…{}", &message[..start], &message[end..])
}

/// Exact, for settings.
pub fn setting(duration: Option<prost_types::Duration>) -> String {
    format!("{:?}", to_std(duration))
}

/// To a tenth of a second, for what is measured.
pub fn seconds(duration: Duration) -> String {
    format!("{:.1}s", duration.as_secs_f64())
}

pub fn to_std(duration: Option<prost_types::Duration>) -> Duration {
    duration.and_then(|duration| duration.try_into().ok()).unwrap_or_default()
}

/// In UTC, to the second.
pub fn time(timestamp: Option<prost_types::Timestamp>) -> String {
    timestamp.map(|time| prost_types::Timestamp { nanos: 0, ..time }.to_string()).unwrap_or_default()
}
