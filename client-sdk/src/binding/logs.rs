//! Keeps the SDK's log lines until the host fetches them.

use std::{
    collections::VecDeque,
    fmt::{self, Write},
    sync::Arc,
};

use fleetcap_agent::lock::Mutex;
use fleetcap_fork::Global;
use tracing::{Event, Metadata, Subscriber, field::Field, level_filters::LevelFilter, span};

use super::Queue;

/// Past this, the oldest is dropped.
const MAX_UNREAD: usize = 1_000;

static UNREAD: Global<Mutex<VecDeque<Line>>> = Global::new();

pub struct Line {
    /// `info`, `warning` or `error`.
    pub level: &'static str,
    pub text: String,
}

/// From now on, `token` comes on `queue` whenever there begin to be lines. False if it has been called before.
pub fn start(queue: Arc<Queue>, token: u64) -> bool {
    tracing::subscriber::set_global_default(Keeper { queue, token }).is_ok()
}

pub fn next() -> Option<Line> {
    UNREAD.get().lock().pop_front()
}

/// Not tracing-subscriber's, whose locks a fork could leave held.
struct Keeper {
    queue: Arc<Queue>,
    token: u64,
}

impl Subscriber for Keeper {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= LevelFilter::INFO
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(LevelFilter::INFO)
    }

    fn event(&self, event: &Event<'_>) {
        let mut text = String::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            let _ = match field.name() {
                "message" => write!(text, "{value:?}"),
                name => write!(text, " {name}={value:?}"),
            };
        });
        let level = match *event.metadata().level() {
            tracing::Level::ERROR => "error",
            tracing::Level::WARN => "warning",
            _ => "info",
        };
        let mut unread = UNREAD.get().lock();
        if unread.len() == MAX_UNREAD {
            unread.pop_front();
        }
        unread.push_back(Line { level, text: text.replace(char::is_control, " ") });
        if unread.len() == 1 {
            self.queue.push(self.token);
        }
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}

    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}

    fn enter(&self, _: &span::Id) {}

    fn exit(&self, _: &span::Id) {}
}
