//! Gives values numbers that are never given again, so that a stale one finds nothing.
//!
//! It has no lock, since a forked child goes on using it. A fork can only leak a slot that another thread was using.

use std::{
    cell::UnsafeCell,
    ops::Deref,
    sync::atomic::{AtomicU32, AtomicU64, Ordering::*},
};

use once_cell::race::OnceBox;

const SLOTS_PER_CHUNK: usize = 1 << 10;
const CHUNKS: usize = 1 << 14;
pub(crate) const CAPACITY: usize = SLOTS_PER_CHUNK * CHUNKS;
/// One, in the high half of a word.
const HIGH_ONE: u64 = 1 << 32;

/// A number has its slot's generation in the high half, and the slot's index in the low half.
pub(crate) struct Table<T> {
    chunks: [OnceBox<Vec<Slot<T>>>; CHUNKS],
    /// How many slots have ever been used.
    used: AtomicU32,
    /// The first free slot's index plus one, or 0. The high half counts changes, so that a stale swap fails.
    first_free: AtomicU64,
}

struct Slot<T> {
    /// The generation in the high half, which is odd while the value can be found. The low half counts its borrows.
    state: AtomicU64,
    /// As in `first_free`.
    next_free: AtomicU32,
    /// It is written only while the generation is even and there is no borrow, by the one thread that owns the slot.
    value: UnsafeCell<Option<T>>,
}

// SAFETY: threads share the value only through borrows, and any of them may be the one to drop it.
unsafe impl<T: Send + Sync> Sync for Slot<T> {}

/// Keeps its value alive, even if that is removed meanwhile.
pub(crate) struct Borrow<'a, T> {
    table: &'a Table<T>,
    slot: &'a Slot<T>,
    index: u32,
}

impl<T> Table<T> {
    pub const fn new() -> Self {
        Self {
            chunks: [const { OnceBox::new() }; CHUNKS],
            used: AtomicU32::new(0),
            first_free: AtomicU64::new(0),
        }
    }

    /// `None` if it is full. No number is 0.
    #[inline]
    pub fn insert(&self, value: T) -> Option<u64> {
        let (index, slot) = self.pop_free().or_else(|| self.add_slot())?;
        // SAFETY: this thread took the slot off the free list, or was the first to have it.
        unsafe { *slot.value.get() = Some(value) };
        let state = slot.state.load(Relaxed) + HIGH_ONE;
        slot.state.store(state, Release);
        Some(state | u64::from(index))
    }

    #[inline]
    pub fn borrow(&self, number: u64) -> Option<Borrow<'_, T>> {
        let (index, slot) = (number as u32, self.slot(number as u32)?);
        let is_its = |state: u64| state / HIGH_ONE == number / HIGH_ONE && can_be_found(state);
        slot.state.fetch_update(Acquire, Relaxed, |state| is_its(state).then(|| state + 1)).ok()?;
        Some(Borrow { table: self, slot, index })
    }

    #[inline]
    fn slot(&self, index: u32) -> Option<&Slot<T>> {
        let index = index as usize;
        self.chunks.get(index / SLOTS_PER_CHUNK)?.get()?.get(index % SLOTS_PER_CHUNK)
    }

    #[inline]
    fn pop_free(&self) -> Option<(u32, &Slot<T>)> {
        let first_of =
            |word: u64| (word as u32).checked_sub(1).and_then(|index| Some((index, self.slot(index)?)));
        let pop = |word| Some(changed(word, first_of(word)?.1.next_free.load(Relaxed)));
        first_of(self.first_free.fetch_update(Acquire, Acquire, pop).ok()?)
    }

    #[inline]
    fn push_free(&self, index: u32, slot: &Slot<T>) {
        let _ = self.first_free.fetch_update(Release, Relaxed, |word| {
            slot.next_free.store(word as u32, Relaxed);
            Some(changed(word, index + 1))
        });
    }

    #[cold]
    fn add_slot(&self) -> Option<(u32, &Slot<T>)> {
        let index = self
            .used
            .fetch_update(Relaxed, Relaxed, |used| (used < CAPACITY as u32).then_some(used + 1))
            .ok()?;
        let empty = |_| Slot { state: 0.into(), next_free: 0.into(), value: None.into() };
        let new_chunk = || Box::new((0..SLOTS_PER_CHUNK).map(empty).collect());
        self.chunks[index as usize / SLOTS_PER_CHUNK].get_or_init(new_chunk);
        Some((index, self.slot(index)?))
    }
}

fn can_be_found(state: u64) -> bool {
    state & HIGH_ONE != 0
}

fn changed(first_free: u64, first: u32) -> u64 {
    (first_free.wrapping_add(HIGH_ONE) & !(HIGH_ONE - 1)) | u64::from(first)
}

impl<T> Borrow<'_, T> {
    /// True for only one caller. The value is dropped with its last borrow.
    #[inline]
    pub fn remove(&self) -> bool {
        let next_generation = |state| can_be_found(state).then(|| state.wrapping_add(HIGH_ONE));
        self.slot.state.fetch_update(Relaxed, Relaxed, next_generation).is_ok()
    }
}

impl<T> Deref for Borrow<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: nothing writes it while there is a borrow.
        unsafe { &*self.slot.value.get() }.as_ref().expect("a slot that could be found has a value")
    }
}

impl<T> Drop for Borrow<'_, T> {
    #[inline]
    fn drop(&mut self) {
        let state = self.slot.state.fetch_sub(1, AcqRel) - 1;
        if state as u32 == 0 && !can_be_found(state) {
            // SAFETY: this was the last borrow, and no other can be made.
            let value = unsafe { (*self.slot.value.get()).take() };
            // A slot whose generations have run out is never used again.
            if state != 0 {
                self.table.push_free(self.index, self.slot);
            }
            drop(value);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    #[test]
    fn racing_threads_remove_each_value_once_and_never_find_another_by_its_number() {
        let (table, latest) = (Box::new(Table::new()), [0; 4].map(AtomicU64::new));
        let (alive, removed) = (Arc::new(()), AtomicU64::new(0));
        let remove = |number: u64| {
            let Some(value) = table.borrow(number) else { return };
            let (own_number, _): &(AtomicU64, Arc<()>) = &value;
            assert_eq!(own_number.load(Relaxed), number);
            removed.fetch_add(value.remove().into(), Relaxed);
        };
        std::thread::scope(|scope| {
            for own in &latest {
                scope.spawn(|| {
                    for _ in 0..200_000 {
                        let number = table.insert((AtomicU64::new(0), alive.clone())).unwrap();
                        table.borrow(number).unwrap().0.store(number, Relaxed);
                        own.store(number, Release);
                        latest.iter().for_each(|number| remove(number.load(Acquire)));
                    }
                });
            }
        });
        assert_eq!((removed.into_inner(), Arc::strong_count(&alive)), (800_000, 1));
        assert!(table.used.load(Relaxed) < 100, "slots are used again");
    }

    #[test]
    fn a_slot_is_retired_before_its_numbers_repeat() {
        let table = Box::new(Table::new());
        let first = table.insert("first").unwrap();
        assert!(table.borrow(first).unwrap().remove());
        table.slot(0).unwrap().state.store(u64::from(u32::MAX - 1) << 32, Relaxed);
        let last = table.insert("last").unwrap();
        assert!(last as u32 == 0 && table.borrow(last).unwrap().remove());
        assert_eq!(table.insert("next").unwrap() as u32, 1);
        assert!([0, first, last].iter().all(|number| table.borrow(*number).is_none()));
    }
}
