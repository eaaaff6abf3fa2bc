//! Counts each caller's connections and streams.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, PoisonError},
};

use tonic::Status;

use super::Caller;

#[derive(Default)]
pub struct Seats(Mutex<BTreeMap<(Arc<str>, Kind), usize>>);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Connection,
    Stream,
}

/// Free again when dropped.
pub struct Seat(Arc<Seats>, (Arc<str>, Kind));

impl Seats {
    pub fn take(self: &Arc<Self>, caller: &Caller, kind: Kind) -> Result<Seat, Status> {
        let (what, most) = match kind {
            Kind::Connection => ("connections", caller.max_connections),
            Kind::Stream => ("streams", caller.max_streams),
        };
        let (name, mut taken) =
            (&caller.access.caller, self.0.lock().unwrap_or_else(PoisonError::into_inner));
        let count = taken.entry((name.clone(), kind)).or_default();
        if *count >= most {
            return Err(Status::resource_exhausted(format!(
                "caller \"{name}\" has its most {what}, {most}; see max_{what}"
            )));
        }
        *count += 1;
        Ok(Seat(self.clone(), (name.clone(), kind)))
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.0
            .0
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .entry(self.1.clone())
            .and_modify(|count| *count -= 1);
    }
}
