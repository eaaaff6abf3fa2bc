//! Keeps one limit's group in step with the costs and links in its terms, and knows when calls that lacked a link have ended.

use std::sync::{Arc, Weak};

use fleetcap_proto::{LimitName, v1};

use crate::pool::{Link, Links, Pool, PoolGroup};

#[derive(Default)]
pub struct Linking {
    /// As the terms last had them. `None` while the limit neither counts cost nor has links.
    told: Option<Vec<v1::Link>>,
    counts_cost: bool,
    versions: u64,
    /// Those that running calls may still hold.
    earlier: Vec<Weak<Links>>,
    /// A link has been added, and calls that began without it may be running.
    is_draining: bool,
}

impl Linking {
    /// The other limits.
    pub fn names<'a>(&'a self, own: &'a LimitName) -> impl Iterator<Item = &'a str> {
        self.told.iter().flatten().map(|link| link.limit.as_str()).filter(move |name| *name != own.as_str())
    }

    pub fn is_behind(&self, terms: &v1::LeaseTerms) -> bool {
        self.told.as_ref() != wanted(terms) || self.counts_cost != terms.max_cost.is_some()
    }

    /// `group_of` gives the group of another limit.
    pub fn follow(
        &mut self,
        terms: &v1::LeaseTerms,
        group: &PoolGroup,
        mut group_of: impl FnMut(&str) -> Arc<PoolGroup>,
    ) {
        let had = |link: &v1::Link| self.told.iter().flatten().any(|old| old.limit == link.limit);
        let is_stricter = !terms.links.iter().all(had);
        (self.told, self.counts_cost) = (wanted(terms).cloned(), terms.max_cost.is_some());
        self.versions += 1;
        self.earlier.retain(|links| links.strong_count() > 0);
        self.earlier.extend(group.links().as_ref().map(Arc::downgrade));

        let link = |v1::Link { limit, classes }: &v1::Link| Link {
            group: (**limit != *group.limit).then(|| group_of(limit)),
            classes: classes.clone(),
        };
        let mut limits: Vec<_> = terms.links.iter().map(link).collect();
        if limits.iter().all(|link| link.group.is_some()) {
            limits.push(Link { group: None, classes: Vec::new() });
        }
        // First, so that no caller has the new links and counts by the old terms.
        group.set_max_cost(terms.max_cost);
        group.set_links(self.told.is_some().then(|| Arc::new(Links { version: self.versions, limits })));
        if is_stricter {
            self.is_draining = true;
            group.pools().iter().for_each(|pool| pool.semaphore.mark_calls());
        }
    }

    /// Whether every running call has taken all the present links.
    pub fn is_obeyed(&mut self, group: &PoolGroup) -> bool {
        self.is_draining = self.is_draining && {
            // Marks are on permits that are released, which a rate's never are.
            let plain_calls = |pool: &Arc<Pool>| match group.guard.is_rate() {
                true => pool.spending.running_plainly(),
                false => pool.semaphore.marked_calls(),
            };
            self.earlier.iter().any(|links| links.strong_count() > 0)
                || group.pools().iter().any(|it| plain_calls(it) > 0)
        };
        !self.is_draining
    }
}

fn wanted(terms: &v1::LeaseTerms) -> Option<&Vec<v1::Link>> {
    (terms.max_cost.is_some() || !terms.links.is_empty()).then_some(&terms.links)
}
