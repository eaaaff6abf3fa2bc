//! Which limits link to which. Links are one level deep, so they can form no loop.

use std::collections::{BTreeMap, BTreeSet};

use fleetcap_proto::LimitName;

use super::{Definition, Limits, limits::Edit};
use crate::fault::Fault;

/// For each limit that is linked to: the limits that link to it, now or when a temporary change has ended.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LinkIndex(BTreeMap<LimitName, BTreeSet<LimitName>>);

impl LinkIndex {
    pub fn linking_to(&self, name: &LimitName) -> impl Iterator<Item = &LimitName> + use<'_> {
        self.0.get(name).into_iter().flatten()
    }

    pub fn add(&mut self, name: &LimitName, definition: &Definition) {
        definition.links().for_each(|link| _ = self.0.entry(link.clone()).or_default().insert(name.clone()));
    }

    pub fn remove(&mut self, name: &LimitName, definition: &Definition) {
        for link in definition.links() {
            if self.0.get_mut(link).is_some_and(|names| names.remove(name) && names.is_empty()) {
                self.0.remove(link);
            }
        }
    }
}

/// Judges the limits as they would be after all the edits. A fault comes with the limit that it is about.
pub(super) fn check<'a>(limits: &Limits, edits: &'a [Edit]) -> Result<(), (&'a LimitName, Fault)> {
    let edited: BTreeMap<_, _> =
        edits.iter().map(|it| (&it.revision.limit, it.definition.as_ref())).collect();
    let after = |name: &LimitName| edited.get(name).copied().unwrap_or_else(|| limits.definition(name));
    let check_one = |name: &LimitName, definition: Option<&Definition>| {
        let still_links = |other: &&LimitName| after(other).is_some_and(|it| it.links().any(|to| to == name));
        let linking = limits.linking_to(name).find(still_links);
        let Some(definition) = definition else {
            return linking.map_or(Ok(()), |other| Err(in_use(name, other, limits)));
        };
        definition.links().try_for_each(|link| check_link(name, link, after(link)))?;
        match linking.filter(|_| definition.links().next().is_some()) {
            Some(other) => Err(Fault::invalid(
                "also",
                format!(
                    "\"{other}\" links to \"{name}\", and links are one level deep; add these to the also of \"{other}\""
                ),
            )),
            None => Ok(()),
        }
    };
    // Deletions come first: a link that is missing because it is being deleted is best told as that.
    let (deleted, kept): (Vec<_>, _) = edited.iter().partition(|(_, definition)| definition.is_none());
    let mut all = deleted.into_iter().chain(kept);
    all.try_for_each(|(name, definition)| check_one(name, *definition).map_err(|fault| (*name, fault)))
}

fn check_link(name: &LimitName, link: &LimitName, linked: Option<&Definition>) -> Result<(), Fault> {
    let problem = match linked {
        _ if link == name => {
            format!("\"{name}\" would link to itself, which is a loop; name only other limits")
        }
        None => format!("there is no limit called \"{link}\"; create it first"),
        Some(linked) if linked.links().any(|it| it == name) => {
            format!("\"{link}\" links to \"{name}\", so this would be a loop; link them one way only")
        }
        Some(linked) if linked.links().next().is_some() => {
            format!("\"{link}\" has links of its own, and links are one level deep; name each limit here")
        }
        Some(_) => return Ok(()),
    };
    Err(Fault::invalid("also", problem))
}

fn in_use(name: &LimitName, by: &LimitName, limits: &Limits) -> Fault {
    let is_linked_now = limits.has_link(by.as_str(), name);
    let when = if is_linked_now { "" } else { " again when its temporary change ends" };
    Fault::Precondition(format!(
        "\"{name}\" cannot be deleted, since \"{by}\" links to it{when}; take it out of the also of \"{by}\" first"
    ))
}
