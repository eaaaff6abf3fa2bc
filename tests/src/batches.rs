//! A seeded, endless series of the writes that Raft makes: appends, overwrites, compactions and snapshots.

use fleetcap_control_plane::consensus::Batch;
use raft::prelude::{Entry, HardState, Snapshot};

pub fn batches(seed: u64) -> impl Iterator<Item = Batch> {
    let mut random = fastrand::Rng::with_seed(seed);
    let (mut term, mut compacted, mut last) = (1, 0, 0);
    std::iter::repeat_with(move || {
        let mut batch = Batch::default();
        match random.u32(..12) {
            0 => (term, last) = (term + 1, random.u64(compacted..=last)),
            1 | 2 if compacted < last => {
                batch.discard_log = random.u32(..3) == 0;
                compacted = random.u64(compacted + 1..=if batch.discard_log { last + 20 } else { last });
                last = if batch.discard_log { compacted } else { last };
                let mut snapshot =
                    Snapshot { data: noise(&mut random, 300_000).into(), ..Default::default() };
                (snapshot.mut_metadata().index, snapshot.mut_metadata().term) = (compacted, term);
                batch.snapshot = Some(snapshot);
            }
            _ => {}
        }
        // Now and then as large as a peer's entry may be.
        let (count, largest) = (random.u32(1..40), if random.u32(..20) == 0 { 30_000 } else { 200 });
        for _ in 0..count {
            last += 1;
            batch.entries.push(Entry {
                index: last,
                term,
                data: noise(&mut random, largest).into(),
                ..Default::default()
            });
        }
        batch.hard_state = HardState { term, vote: random.u64(..), commit: compacted, ..Default::default() };
        batch
    })
}

fn noise(random: &mut fastrand::Rng, longest: usize) -> Vec<u8> {
    let mut bytes = vec![0; random.usize(..longest)];
    random.fill(&mut bytes);
    bytes
}
