//! Values that belong to one process.

use once_cell::race::OnceBox;

use crate::Process;

/// A value that a child can neither use nor drop, since either could take a lock or close a file.
pub struct Private<T> {
    process: Process,
    /// `None` only while it is dropped.
    value: Option<T>,
}

/// A value of which each process makes its own, on first use.
pub struct PerProcess<T> {
    own: Private<T>,
    /// That of the next descendant to have used it.
    next: OnceBox<Self>,
}

/// A static of which each process has its own.
pub struct Global<T>(OnceBox<PerProcess<T>>);

impl<T> Private<T> {
    pub fn new(value: T) -> Self {
        Self { process: Process::current(), value: Some(value) }
    }

    /// `None` in a child.
    #[inline]
    pub fn get(&self) -> Option<&T> {
        self.value.as_ref().filter(|_| self.process.is_current())
    }
}

impl<T> Drop for Private<T> {
    fn drop(&mut self) {
        if !self.process.is_current() {
            std::mem::forget(self.value.take());
        }
    }
}

impl<T> PerProcess<T> {
    pub fn new(value: T) -> Self {
        Self { own: Private::new(value), next: OnceBox::new() }
    }

    /// `renew` is given an ancestor's value, and may read only the parts that have no lock. If threads race, each may
    /// run it, and one result is kept.
    #[inline(always)]
    pub fn get(&self, renew: impl FnOnce(&T) -> T) -> &T {
        match self.own.get() {
            Some(value) => value,
            None => self.get_in_child(renew),
        }
    }

    #[cold]
    #[inline(never)]
    fn get_in_child(&self, renew: impl FnOnce(&T) -> T) -> &T {
        match self.next.get() {
            Some(next) => next.get(renew),
            None => self.next.get_or_init(|| Box::new(Self::new(renew(self.own_value())))).own_value(),
        }
    }

    fn own_value(&self) -> &T {
        self.own.value.as_ref().expect("it has not been dropped")
    }
}

impl<T: Default> Global<T> {
    #[expect(clippy::new_without_default, reason = "it is only ever a static")]
    pub const fn new() -> Self {
        Self(OnceBox::new())
    }

    #[inline]
    pub fn get(&self) -> &T {
        self.0.get_or_init(|| Box::new(PerProcess::new(T::default()))).get(|_| T::default())
    }
}
