//! The callers of one pod that are due to be polled. Nothing else polls them, so a lost wake-up shows.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex},
    task::{Wake, Waker},
};

#[derive(Clone, Default)]
pub struct Woken(Arc<Mutex<BTreeSet<u64>>>);

struct Caller(Woken, u64);

impl Woken {
    pub fn add(&self, caller: u64) {
        self.0.lock().unwrap().insert(caller);
    }

    pub fn pop(&self) -> Option<u64> {
        self.0.lock().unwrap().pop_first()
    }

    pub fn waker(&self, caller: u64) -> Waker {
        Arc::new(Caller(self.clone(), caller)).into()
    }
}

impl Wake for Caller {
    fn wake(self: Arc<Self>) {
        self.0.add(self.1);
    }
}
