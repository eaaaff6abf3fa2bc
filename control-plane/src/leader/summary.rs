//! Where every permit of a limit is, and one sentence on its state.

use std::time::Duration;

use fleetcap_proto::{
    LimitName, Moment,
    v1::{self, PermitStates},
};

use super::{Leader, expiry};
use crate::state::{Limit, State};

impl Leader {
    pub(super) fn permit_states(
        &self,
        now: Moment,
        name: &LimitName,
        limit: &Limit,
        state: &State,
    ) -> PermitStates {
        let ([mut in_use, mut idle, mut recalling, mut silent, mut unheard], mut reclaimed_at) =
            ([0u32; 5], None);
        for (book, (account, _, count)) in
            self.books.get(name).iter().flat_map(|book| book.ledger.accounts().map(move |it| (book, it)))
        {
            let (Some(tenure), Some(record), 1..) =
                (self.leases.get(&account.lease), state.lease(account.lease), count)
            else {
                continue;
            };
            if tenure.stream.is_none() {
                let sum = if book.ledger.is_attached(account) { &mut silent } else { &mut unheard };
                *sum = sum.saturating_add(count);
                reclaimed_at = reclaimed_at.max(Some(expiry::due(tenure.renewed_at, record)));
                continue;
            }
            let owed =
                if tenure.takes_permits() { book.allocator.owed_by(account).min(count) } else { count };
            let busy = book.readings.get(&account).map_or(0, |reading| reading.in_flight).min(count - owed);
            for (sum, more) in [(&mut recalling, owed), (&mut in_use, busy), (&mut idle, count - owed - busy)]
            {
                *sum = sum.saturating_add(more);
            }
        }
        // Unheard pods count at their ceilings, but cannot really have more than the others leave.
        let (cap, known) = (
            limit.record.max_concurrent,
            [in_use, idle, recalling, silent].into_iter().fold(0, u32::saturating_add),
        );
        let unheard = unheard.min(limit.record.promised.saturating_sub(known));
        PermitStates {
            in_use: Some(in_use),
            idle: Some(idle),
            recalling: Some(recalling),
            silent: Some(silent + unheard),
            free: Some(cap.saturating_sub(known + unheard)),
            over_cap: Some((known + unheard).saturating_sub(cap)),
            reclaimed_in: reclaimed_at
                .and_then(|at| Duration::from_millis(at.since(now).as_millis() as u64).try_into().ok()),
        }
    }
}

/// The word for a limit's condition, and the sentence.
pub fn summarise(limit: &v1::Limit, restore_wait: Option<Duration>) -> (&'static str, String) {
    let (cap, demand, states) =
        (limit.max_concurrent(), limit.demand(), limit.permit_states.unwrap_or_default());
    let held = || format!("{} held for silent pods", counted(states.silent(), "permit is", "permits are"));
    let and_held = || if states.silent() > 0 { format!(", and {}", held()) } else { String::new() };
    if let Some(wait) = restore_wait {
        return (
            "restored",
            format!("Restored from a backup: no pod gets a lease for another {} s", wait.as_secs() + 1),
        );
    }
    match () {
        () if limit.mode == "observe" => (
            "observing",
            format!(
                "Observing: demand is {demand} for {cap}, and {} would have been refused",
                limit.would_refuse()
            ),
        ),
        () if limit.promised() > cap && states.recalling() > 0 => (
            "lowering",
            format!(
                "Lowering to {cap}: {} still draining{}",
                counted(states.recalling(), "call", "calls"),
                and_held()
            ),
        ),
        () if limit.promised() > cap && states.silent() > 0 => {
            ("lowering", format!("Lowering to {cap}: {}", held()))
        }
        () if !limit.enforced() => {
            ("tightening", format!("Tightening: some pods do not obey the new settings yet{}", and_held()))
        }
        () if cap == 0 => ("paused", "Paused: the cap is 0, so every call is refused".into()),
        () if demand > cap || (limit.saturated() && states.silent() > 0) => {
            ("saturated", format!("Saturated: demand is {demand} for {cap}{}", and_held()))
        }
        () if limit.saturated() && (!limit.classes.is_empty() || limit.keys() > 0) => (
            "saturated",
            format!("Saturated in part: demand is {demand} for {cap}, but a class or a key has no more room"),
        ),
        () if states.silent() > 0 => ("silent", format!("Short of permits: {}", held())),
        () if limit.recently_refused() > 0 => {
            let refused = counted(limit.recently_refused(), "call", "calls");
            (
                "refusing",
                format!(
                    "Refusing some: {refused} in the last 10 s, although demand is only {demand} for {cap}"
                ),
            )
        }
        () if limit.pods() == 0 => ("unused", "Unused: no pod has a lease".into()),
        () => ("healthy", format!("Healthy: {} of {cap} in use", states.in_use())),
    }
}

fn counted(count: u32, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}
