//! One rate's calls as the vendor counts them, in every window, and the rates that bind them.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use fleetcap_proto::{LeaseId, Moment, SlotName};

use super::{
    Scope,
    asked::{Field, Fields},
    millis,
    promise::{bound_under, scopes_of},
};

#[derive(Clone, Default)]
pub struct Windows {
    /// Of the limit as it is, or as it last was.
    pub is_rate: bool,
    /// Oldest first.
    starts: Vec<Start>,
    /// All that was asked for since the limit was last called enforced. One of them, at least, must be kept.
    settings: Vec<Fields>,
}

#[derive(Clone)]
pub struct Start {
    pub at: Moment,
    pub name: SlotName,
    pub lease: LeaseId,
    pub call: u64,
    /// Less any refund.
    pub permits: u32,
}

impl Windows {
    /// Gives the scopes to check.
    pub fn note_start(&mut self, start: Start) -> Vec<Scope<Arc<str>>> {
        let scopes = scopes_of(&start.name).collect();
        self.starts.push(start);
        scopes
    }

    pub fn note_refund(&mut self, call: u64, permits_left: u32) {
        let start = self.starts.iter_mut().rev().find(|start| start.call == call);
        start.into_iter().for_each(|start| start.permits = permits_left);
    }

    /// Gives the scopes to check, since from now on the latest settings hold for earlier calls too.
    pub fn follow(&mut self, now: Moment, asked: &Fields, is_enforced: bool) -> Vec<Scope<Arc<str>>> {
        self.is_rate = asked.number(Field::Window).is_some();
        if self.is_rate && self.settings.last() != Some(asked) {
            self.settings.push(asked.clone());
        }
        if !is_enforced || self.settings.len() < 2 {
            return Vec::new();
        }
        self.settings.drain(..self.settings.len() - 1);
        let scopes = self.within(now, asked).flat_map(|start| scopes_of(&start.name));
        scopes.collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// The cluster has forgotten the limit. Another of its name answers only for calls that this one had to count.
    pub fn note_gone(&mut self, now: Moment) {
        let counted =
            |it: &Fields| if it.number(Field::Observe) == Some(1) { Duration::ZERO } else { span(it) };
        if let Some(shortest) = std::mem::take(&mut self.settings).iter().map(counted).min() {
            self.starts.retain(|start| now.since(start.at) < shortest);
        }
    }

    /// The calls in the window that ends now, and their cap, if that is broken under all the settings.
    pub fn excess(
        &self,
        now: Moment,
        scope: &Scope<Arc<str>>,
        is_promised: impl Fn(LeaseId) -> bool,
    ) -> Option<(u64, u32)> {
        let mut broken = (1, 0);
        for settings in &self.settings {
            // A class that is new had no cap to keep.
            let is_new = matches!(scope, Scope::Class(class) if !settings.classes().contains_key(&**class));
            let counts =
                |start: &&Start| scopes_of(&start.name).any(|it| it == *scope) && is_promised(start.lease);
            broken = (
                self.within(now, settings).filter(counts).map(|it| u64::from(it.permits)).sum(),
                bound_under(Some(settings), scope),
            );
            if broken.1 == u32::MAX || broken.0 <= broken.1.into() || (is_new && self.settings.len() > 1) {
                return None;
            }
        }
        Some(broken)
    }

    fn within(&self, now: Moment, settings: &Fields) -> impl Iterator<Item = &Start> {
        let span = span(settings);
        self.starts.iter().rev().take_while(move |start| now.since(start.at) < span)
    }
}

/// Calls that begin within so long of each other can reach the vendor in one window: the first as late as the promise
/// allows, and the last at once.
pub fn span(settings: &Fields) -> Duration {
    let window = settings.number(Field::Window).unwrap_or(0);
    let margin = settings.number(Field::Margin).unwrap_or((window / 50).max(50));
    millis((window + margin).into()) - millis(window.into()) / 100
}
