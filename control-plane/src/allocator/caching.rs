//! Decides where an idle permit is worth keeping.
//!
//! A kept permit saves its slot a borrow, and costs a recall if another needs it first. That pays where the slot has
//! a fair part of the slack to itself, or has most of the demand.

use fleetcap_proto::Dialect;

use super::{
    groups::Load,
    index::SlotIndex,
    slot::SlotState,
    tuning::{BUSY_KEY_DEMAND, HEADROOM_WORTH_KEEPING},
};
use crate::ledger::Sums;

pub fn pays(slot: &SlotState, index: &SlotIndex, sums: &Sums) -> bool {
    // An agent of the first release gives a borrow little time, and does not say if its callers only try. So it is
    // better off with permits at hand, except for a key whose calls are few.
    let is_seldom_used = slot.name.has_key() && slot.usage.demand < BUSY_KEY_DEMAND;
    (slot.dialect == Dialect::First && !is_seldom_used)
        || headroom(slot, index, sums) >= HEADROOM_WORTH_KEEPING * slot.usage.permits_per_call()
}

/// What a slot that keeps permits is given beyond its claim, since one that has just run out is likely to again.
pub fn extra(slot: &SlotState, has_tried: bool, index: &SlotIndex, sums: &Sums) -> u32 {
    let to_its_share = (slot.usage.demand + headroom(slot, index, sums) - f64::from(slot.held)) as u32;
    let usable = slot.claim.most.map_or(u32::MAX, |most| most.saturating_sub(slot.held));
    // A miss costs a caller that borrows some time, but one that only tries its call.
    let is_in_use = slot.held > 1 || slot.usage.demand > 0.0;
    let cost = slot.usage.cost.max(1);
    let wanted =
        if has_tried && is_in_use { u32::MAX } else { (slot.held / cost).isqrt().saturating_sub(1) * cost };
    wanted.min(to_its_share).min(usable)
}

/// A slot's part of what demand leaves of its tightest cap. Parts go by spread, so all are as likely to run out.
pub fn headroom(slot: &SlotState, index: &SlotIndex, sums: &Sums) -> f64 {
    let (name, usage) = (&slot.name, slot.usage);
    let part = |cap: u32, loads: &mut dyn Iterator<Item = Load>| {
        let (demand, spread) =
            loads.fold((0.0, 0.0), |sum, load| (sum.0 + load.demand(), sum.1 + load.spread()));
        let part = (f64::from(cap) - demand) * usage.spread() / spread;
        if 2.0 * usage.demand > demand && cap > 0 {
            part.max(HEADROOM_WORTH_KEEPING * usage.permits_per_call())
        } else {
            part
        }
    };
    let class = || index.classes.get(&name.class).map(|class| class.holders.load).into_iter();
    let of_limit = part(sums.total().usable_cap(), &mut [index.load].into_iter());
    let of_reservation = part(sums.kept_for(&name.class), &mut class());
    let of_class = part(sums.class_terms(&name.class).max, &mut class());
    let of_key = part(
        sums.usable_key_cap(&name.key),
        &mut index.groups_of_key(&name.key).map(|(_, it)| it.holders.load),
    );
    of_limit.max(of_reservation).min(of_class).min(of_key)
}
