//! Which limits a call takes, and in which of their pools.

use std::sync::Arc;

use fleetcap_proto::SlotName;

use super::{Pool, PoolGroup};

/// What a limit has if it counts cost or has links. Each call holds it, which tells the protocol when they have all ended.
pub struct Links {
    /// Differs from those of the limit's earlier ones.
    pub version: u64,
    /// In the order in which they are taken. One of them is the limit itself.
    pub limits: Vec<Link>,
}

pub struct Link {
    /// `None` for the limit itself.
    pub group: Option<Arc<PoolGroup>>,
    pub classes: Vec<String>,
}

/// The same, for the calls of one class and key.
pub struct Chain {
    version: u64,
    /// `None` for the pool that it belongs to.
    pub pools: Vec<Option<Arc<Pool>>>,
    /// The place of the limit itself.
    pub own: usize,
    /// The limit has links, and neither it nor they have the class.
    pub lacks_class: bool,
}

impl Links {
    /// The other limits.
    pub fn groups(&self) -> impl Iterator<Item = &Arc<PoolGroup>> {
        self.limits.iter().filter_map(|link| link.group.as_ref())
    }

    pub fn has_class(&self, class: &str) -> bool {
        self.limits.iter().any(|link| link.has_class(class))
    }
}

impl Link {
    pub fn has_class(&self, class: &str) -> bool {
        self.classes.iter().any(|its| its == class)
    }
}

impl Pool {
    /// `links` are its limit's. Only a pool's first call under them takes a lock.
    pub fn chain(&self, links: &Links) -> Arc<Chain> {
        self.chain.load_full().filter(|chain| chain.version == links.version).unwrap_or_else(|| {
            let chain = Arc::new(self.new_chain(links));
            self.chain.store(Some(chain.clone()));
            chain
        })
    }

    fn new_chain(&self, links: &Links) -> Chain {
        let SlotName { class, key } = &self.name;
        let is_known = links.has_class(class);
        let pool_of = |link: &Link| {
            let name = SlotName {
                class: if link.has_class(class) { class.clone() } else { Arc::default() },
                key: key.clone(),
            };
            match &link.group {
                Some(group) => Some(group.pool(&name)),
                None => (is_known && name != self.name).then(|| self.group.pool(&name)),
            }
        };
        Chain {
            version: links.version,
            pools: links.limits.iter().map(pool_of).collect(),
            own: links.limits.iter().position(|link| link.group.is_none()).unwrap_or(0),
            lacks_class: links.limits.len() > 1 && !class.is_empty() && !is_known,
        }
    }
}
