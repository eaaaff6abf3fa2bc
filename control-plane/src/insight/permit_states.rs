//! Where every permit of a limit is.

use fleetcap_proto::{LimitName, Moment, v1::PermitStates};

use super::view::{View, whole_millis};
use crate::state::Limit;

#[derive(Default)]
struct Sums {
    in_use: u32,
    idle: u32,
    recalling: u32,
    silent: u32,
    unheard: u32,
    reclaimed_at: Option<Moment>,
}

pub fn permit_states(view: &View, name: &LimitName, limit: &Limit) -> PermitStates {
    let Sums { in_use, idle, recalling, silent, unheard, reclaimed_at } =
        add_up(view, name).unwrap_or_default();
    let cap = limit.in_force().cap();
    let known = [in_use, idle, recalling, silent].into_iter().fold(0, u32::saturating_add);
    // Unheard pods count at their ceilings, but cannot really have more than the others leave.
    let unheard = unheard.min(limit.loosest.cap.saturating_sub(known));
    PermitStates {
        in_use: Some(in_use),
        idle: Some(idle),
        recalling: Some(recalling),
        silent: Some(silent + unheard),
        free: Some(cap.saturating_sub(known + unheard)),
        over_cap: Some((known + unheard).saturating_sub(cap)),
        reclaimed_in: reclaimed_at.and_then(|at| whole_millis(at.since(view.now))),
    }
}

fn add_up(View { leader, state, .. }: &View, name: &LimitName) -> Option<Sums> {
    let (limit, mut sums) = (leader.limits().get(name)?, Sums::default());
    let add = |sum: &mut u32, more| *sum = sum.saturating_add(more);
    // Permits also come back to be passed on. Only those that must go count as recalled.
    let mut excess = match limit.ledger().sums() {
        sums if sums.excess() > 0 => sums.excess().try_into().unwrap_or(u32::MAX),
        sums if sums.all_fit() => 0,
        _ => u32::MAX,
    };
    for (slot, _, count) in limit.ledger().slots().filter(|(.., count)| *count > 0) {
        let lease = leader.leases().get(slot.lease)?;
        if leader.sessions().stream_of(slot.lease).is_none() {
            add(if limit.ledger().is_attached(slot) { &mut sums.silent } else { &mut sums.unheard }, count);
            sums.reclaimed_at =
                sums.reclaimed_at.max(Some(lease.expires_at(state.leases.get(slot.lease)?, state)));
            continue;
        }
        let owed = if lease.takes_permits() { limit.allocator().due_back(slot).min(excess) } else { count };
        excess = excess.saturating_sub(owed);
        let busy = limit.reading(slot).unwrap_or_default().in_flight.min(count - owed);
        add(&mut sums.recalling, owed);
        add(&mut sums.in_use, busy);
        add(&mut sums.idle, count - owed - busy);
    }
    limit.closed_leases().batches().for_each(|(_, permits)| add(&mut sums.in_use, permits));
    if let Some(ends) = limit.closed_leases().restore_ends() {
        (sums.unheard, sums.reclaimed_at) = (u32::MAX, sums.reclaimed_at.max(Some(ends)));
    }
    Some(sums)
}
