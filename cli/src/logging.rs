//! Logs on standard error.

use std::io::{self, IsTerminal};

use tracing::level_filters::LevelFilter;
use tracing_subscriber::{filter::Targets, prelude::*};

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

/// `libraries` is the most that other crates may say.
pub fn start(format: LogFormat, level: LevelFilter, libraries: LevelFilter) {
    let filter = Targets::new().with_target("fleetcap", level).with_default(libraries.min(level));
    // Nothing here exports spans, and each would cost a call some time.
    let events_only = tracing_subscriber::filter::filter_fn(|metadata| metadata.is_event());
    let layer = tracing_subscriber::fmt::layer().with_writer(io::stderr).with_target(false);
    let layer = match format {
        LogFormat::Text => layer.with_ansi(io::stderr().is_terminal()).boxed(),
        LogFormat::Json => layer.json().flatten_event(true).boxed(),
    };
    tracing_subscriber::registry().with(layer).with(filter).with(events_only).init();
}
