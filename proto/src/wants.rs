//! Who wants permits in a slot. Agent and leader count answers off it alike, so each knows what the other believes.

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Wants {
    /// Callers that wait until a permit comes.
    pub queued: u32,
    /// Callers that wait only for the leader's answer.
    pub borrowing: u32,
    /// Callers that did not wait, and may try again.
    pub tries: u32,
}

/// Which messages both ends of a stream know.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    Claims,
    /// The first release's. A borrow does not say who waits or when they leave, and only a drain stops reuse.
    First,
}

impl Dialect {
    pub fn with_claims(both_know_them: bool) -> Self {
        if both_know_them { Self::Claims } else { Self::First }
    }
}

impl Wants {
    pub fn callers(self) -> u32 {
        self.queued.saturating_add(self.borrowing)
    }

    pub fn total(self) -> u32 {
        self.callers().saturating_add(self.tries)
    }

    pub fn grant(&mut self, mut permits: u32) {
        for wanted in [&mut self.queued, &mut self.borrowing, &mut self.tries] {
            let served = permits.min(*wanted);
            *wanted -= served;
            permits -= served;
        }
    }
}
