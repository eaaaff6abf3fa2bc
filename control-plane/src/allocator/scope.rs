//! Says which cap keeps a slot from a permit, and whose permits would be of use to it.

use fleetcap_proto::{SlotName, v1::Cap};

use super::{groups::Holders, index::SlotIndex};
use crate::ledger::{ClassTerms, Sums};

/// The innermost cap that is met.
pub fn cap_met(name: &SlotName, index: &SlotIndex, sums: &Sums) -> Cap {
    match () {
        () if index.is_key_at_cap(&name.key, sums) => Cap::Key,
        () if !name.class.is_empty() && sums.free_in_class(&name.class) < index.next_cost_of(&name.class) => {
            Cap::Class
        }
        () => Cap::Limit,
    }
}

/// Whether a permit that one class gave up could go to another.
pub fn can_pass(from: &str, to: &str, index: &SlotIndex, sums: &Sums) -> bool {
    let cost = index.next_cost_of(to);
    from == to
        || (sums.free_in_class(to) >= cost && (sums.lendable_by(from) > 0 || sums.offered_to(to) >= cost))
}

/// Those whose permits would be of use to a slot of this name.
pub fn sources<'a>(
    name: &'a SlotName,
    index: &'a SlotIndex,
    sums: &'a Sums,
) -> impl Iterator<Item = &'a Holders> + Clone {
    let key_is_at_cap = index.is_key_at_cap(&name.key, sums);
    let classes = index.classes.iter().filter(|(class, _)| can_pass(class, &name.class, index, sums));
    classes.filter_map(move |(_, class)| match key_is_at_cap {
        true => class.keys.get(&name.key).map(|group| &group.holders),
        false => Some(&class.holders),
    })
}

/// What a class has beyond its reservation, for each of its shares. Under the reservation it is negative.
pub fn level(terms: ClassTerms, permits: u64) -> f64 {
    (permits as f64 - f64::from(terms.reserved)) / f64::from(terms.share)
}
