//! Says which cap keeps a slot from a permit, and whose permits would be of use to it.

use fleetcap_proto::{SlotName, v1::Cap};

use super::{groups::Holders, index::SlotIndex};
use crate::ledger::{ClassTerms, Sums};

/// The innermost cap that is met.
pub fn cap_met(name: &SlotName, sums: &Sums) -> Cap {
    match () {
        () if sums.free_in_key(&name.key) == 0 => Cap::Key,
        () if !name.class.is_empty() && sums.free_in_class(&name.class) == 0 => Cap::Class,
        () => Cap::Limit,
    }
}

/// Whether a permit that one class gave up could go to another.
pub fn can_pass(from: &str, to: &str, sums: &Sums) -> bool {
    from == to || (sums.free_in_class(to) > 0 && (sums.lendable_by(from) > 0 || sums.offered_to(to) > 0))
}

/// Those whose permits would be of use to a slot of this name.
pub fn sources<'a>(
    name: &'a SlotName,
    index: &'a SlotIndex,
    sums: &'a Sums,
) -> impl Iterator<Item = &'a Holders> + Clone {
    let key_is_at_cap = sums.free_in_key(&name.key) == 0;
    let classes = index.classes.iter().filter(|(class, _)| can_pass(class, &name.class, sums));
    classes.filter_map(move |(_, class)| match key_is_at_cap {
        true => class.keys.get(&name.key).map(|group| &group.holders),
        false => Some(&class.holders),
    })
}

/// What a class has beyond its reservation, for each of its shares. Under the reservation it is negative.
pub fn level(terms: ClassTerms, permits: u64) -> f64 {
    (permits as f64 - f64::from(terms.reserved)) / f64::from(terms.share)
}
