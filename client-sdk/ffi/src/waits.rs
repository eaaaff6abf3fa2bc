//! Tasks, and the queues that say when to poll them.

use std::{task::Poll, time::Duration};

use fleetcap_sdk::{
    Refusal,
    binding::{HostCall, Task},
};

use crate::{
    arguments::{buffer, output},
    objects::{Handle, Object, borrow},
    status::{Error, FLEETCAP_OK, FLEETCAP_PENDING, FLEETCAP_REFUSED, Status, guarded},
};

pub(crate) enum Answer {
    Admitted(HostCall),
    Refused(Refusal),
    Done,
}

impl Answer {
    #[inline]
    pub fn of(result: Result<HostCall, Refusal>) -> Self {
        result.map_or_else(Self::Refused, Self::Admitted)
    }

    #[inline]
    pub fn deliver(self, out: &mut Handle) -> Result<Status, Error> {
        let (status, object) = match self {
            Self::Admitted(call) => (FLEETCAP_OK, Object::Permit(call)),
            Self::Refused(refusal) => (FLEETCAP_REFUSED, Object::Refusal(refusal)),
            Self::Done => return Ok(FLEETCAP_OK),
        };
        *out = object.into_handle()?;
        Ok(status)
    }
}

pub(crate) fn start(
    queue: Handle,
    token: u64,
    out: &mut Handle,
    future: impl Future<Output = Answer> + Send + 'static,
) -> Result<Status, Error> {
    if queue == 0 {
        return pollster::block_on(future).deliver(out);
    }
    borrow!(queue: Queue);
    let task = Task::new(queue, token, future);
    let status = poll(&task, out)?;
    if status == FLEETCAP_PENDING {
        *out = Object::Task(task).into_handle()?;
    }
    Ok(status)
}

fn poll(task: &Task<Answer>, out: &mut Handle) -> Result<Status, Error> {
    match task.poll().map_err(Error::failed)? {
        Poll::Pending => Ok(FLEETCAP_PENDING),
        Poll::Ready(Some(answer)) => answer.deliver(out),
        Poll::Ready(None) => Err(Error::handle("a task that has yet to give its result")),
    }
}

/// Makes a queue for the tokens of tasks. In a forked child it starts empty.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fleetcap_queue_new(queue: *mut Handle) -> Status {
    guarded(|| {
        // SAFETY: the caller's.
        let out = unsafe { output("queue", queue) }?;
        *out = Object::Queue(Default::default()).into_handle()?;
        Ok(FLEETCAP_OK)
    })
}

/// Takes up to `capacity` tokens, and waits up to `wait_ms` for the first. A token may be that of a task which has been
/// freed, or which has only just been given out.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fleetcap_queue_take(
    queue: Handle,
    wait_ms: u32,
    tokens: *mut u64,
    capacity: usize,
    count: *mut usize,
) -> Status {
    guarded(|| {
        // SAFETY: the caller's.
        let (count, tokens) = unsafe { (output("count", count)?, buffer("tokens", tokens, capacity)?) };
        borrow!(queue: Queue);
        let taken = queue.take(capacity, Duration::from_millis(wait_ms.into()));
        tokens[..taken.len()].write_copy_of_slice(&taken);
        *count = taken.len();
        Ok(FLEETCAP_OK)
    })
}

/// Gives the status and the result of the function that made the task, or `FLEETCAP_PENDING`. The task's token then comes
/// on its queue when it is worth polling again. The caller frees the task, whether or not it has ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fleetcap_task_poll(task: Handle, result: *mut Handle) -> Status {
    guarded(|| {
        // SAFETY: the caller's.
        let out = unsafe { output("result", result) }?;
        borrow!(task: Task);
        poll(task, out)
    })
}
