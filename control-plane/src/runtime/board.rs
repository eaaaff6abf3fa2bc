//! The one picture of all limits that their watchers share. A watcher has only its place in it.

use std::{
    collections::{BTreeMap, VecDeque},
    ops::Bound,
    sync::Arc,
};

use fleetcap_proto::{LimitName, v1};

use crate::state::MAX_LIMITS;

/// A limit apart from its leases, so that a watcher who wants few of them copies no more.
pub struct Picture {
    pub limit: v1::Limit,
    pub leases: Vec<v1::Lease>,
}

/// `None` for a limit that no longer exists.
pub type Update = (LimitName, Option<Arc<Picture>>);

#[derive(Default)]
pub struct Board {
    /// Each limit's place in `updates`.
    by_name: BTreeMap<LimitName, u64>,
    /// The latest of each limit, and the deletions, in the order in which they were posted.
    updates: BTreeMap<u64, Update>,
    posted: u64,
    deletions: VecDeque<u64>,
    /// The place of the last deletion that is no longer kept.
    forgotten: u64,
}

/// How far a watcher has read: first every limit in name order, and then what has been posted since it began.
pub struct Place {
    listed_to: Option<String>,
    read_to: u64,
}

/// The watcher would never hear of some deletion.
pub struct FellBehind;

impl Board {
    pub fn post(&mut self, name: LimitName, picture: Option<Arc<Picture>>) {
        let replaced = self.by_name.remove(&name).and_then(|place| self.updates.remove(&place));
        if replaced.is_none() && picture.is_none() {
            return;
        }
        self.posted += 1;
        match picture {
            Some(_) => _ = self.by_name.insert(name.clone(), self.posted),
            None => self.deletions.push_back(self.posted),
        }
        self.updates.insert(self.posted, (name, picture));
        if self.deletions.len() > MAX_LIMITS {
            self.forgotten = self.deletions.pop_front().unwrap_or_default();
            self.updates.remove(&self.forgotten);
        }
    }

    pub fn start(&self) -> Place {
        Place { listed_to: Some(String::new()), read_to: self.posted }
    }

    /// `None` once the watcher is up to date.
    pub fn next(&self, place: &mut Place) -> Result<Option<Update>, FellBehind> {
        if place.read_to < self.forgotten {
            return Err(FellBehind);
        }
        if let Some(last) = place.listed_to.take() {
            let later = self.by_name.range::<str, _>((Bound::Excluded(&*last), Bound::Unbounded));
            // One that has changed meanwhile comes with the changes.
            if let Some((name, at)) = later.into_iter().find(|(_, at)| **at <= place.read_to) {
                place.listed_to = Some(name.to_string());
                return Ok(Some(self.updates[at].clone()));
            }
        }
        let next = self.updates.range(place.read_to + 1..).next();
        Ok(next.map(|(at, update)| {
            place.read_to = *at;
            update.clone()
        }))
    }
}

#[cfg(test)]
#[test]
fn a_watcher_comes_to_have_the_latest_of_every_limit_however_posts_and_reads_interleave() {
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (mut board, mut truth, mut seen) = (Board::default(), BTreeMap::new(), BTreeMap::new());
        let (mut place, begins) = (None, random.u64(..100));
        for version in 0..300 {
            let name: LimitName = random.u8(..20).to_string().parse().unwrap();
            let limit = (random.u8(..4) > 0).then(|| v1::Limit { version, ..Default::default() });
            truth.insert(name.clone(), limit.as_ref().map(|limit| limit.version));
            board.post(name, limit.map(|limit| Arc::new(Picture { limit, leases: Vec::new() })));
            if version >= begins {
                let place = place.get_or_insert_with(|| board.start());
                let reads = if version == 299 { usize::MAX } else { random.usize(..2) };
                let updates = std::iter::from_fn(|| board.next(place).ok().unwrap()).take(reads);
                seen.extend(updates.map(|(name, picture)| (name, picture.map(|it| it.limit.version))));
            }
        }
        [&mut truth, &mut seen].into_iter().for_each(|limits| limits.retain(|_, it| it.is_some()));
        assert_eq!(seen, truth, "seed {seed}");
    }
}
