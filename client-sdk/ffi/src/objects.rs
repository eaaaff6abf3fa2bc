//! What handles stand for.

use std::sync::Arc;

use fleetcap_sdk::{
    Bulkhead, Client, Refusal,
    binding::{HostCall, Queue, Receipt, ResponseReader, Task, logs},
};

use crate::{
    status::{Error, FLEETCAP_OK, Status, guarded},
    table::{Borrow, CAPACITY, Table},
    waits::Answer,
};

/// Stands for an object in the library until it is freed. None is 0, and none is given out twice.
pub type Handle = u64;

static OBJECTS: Table<Object> = Table::new();

pub(crate) enum Object {
    Client(Client),
    Bulkhead(Bulkhead),
    Permit(HostCall),
    Receipt(Receipt),
    Refusal(Refusal),
    Queue(Arc<Queue>),
    Task(Task<Answer>),
    Reader(ResponseReader),
    LogLine(logs::Line),
}

impl Object {
    #[inline]
    pub fn into_handle(self) -> Result<Handle, Error> {
        OBJECTS.insert(self).ok_or_else(|| Error::failed(format!("{CAPACITY} handles are in use; free some")))
    }

    /// `wanted` is for the error.
    #[inline]
    pub fn of(handle: Handle, wanted: &str) -> Result<Borrow<'static, Self>, Error> {
        OBJECTS.borrow(handle).ok_or_else(|| Error::handle(wanted))
    }
}

/// `borrow!(client: Client)` turns the handle `client` into a reference, for the rest of the block.
macro_rules! borrow {
    ($name:ident: $kind:ident) => {
        let wanted = concat!("a ", stringify!($name));
        let object = $crate::objects::Object::of($name, wanted)?;
        let $crate::objects::Object::$kind($name) = &*object else {
            return Err($crate::status::Error::handle(wanted));
        };
    };
}
pub(crate) use borrow;

/// Frees a handle of any kind. That cancels a task, and ends a permit's call as `FLEETCAP_CANCELLED`. A client shuts down
/// in the background once it and its bulkheads are freed.
#[unsafe(no_mangle)]
pub extern "C" fn fleetcap_free(handle: Handle) -> Status {
    let wanted = "one of fleetcap's";
    guarded(|| {
        Object::of(handle, wanted)?.remove().then_some(FLEETCAP_OK).ok_or_else(|| Error::handle(wanted))
    })
}
