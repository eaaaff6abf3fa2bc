"""Cancels an asyncio call when its lease is lost or its time is up."""

import os
from asyncio import AbstractEventLoop, CancelledError, Task, TimerHandle, get_running_loop
from collections.abc import Callable
from math import inf
from typing import Any
from weakref import ref

from . import _endings, _threads
from ._loops import call_in, running_task
from ._native import Permit

_LOSS_TOKEN = 0

watching: set["Supervisor"] = set()


class Supervisor:
    """Watches one permit, from `watch` until `end`.

    It holds the task that is inside the call weakly, so that one which is abandoned is collected, and so gives its permit
    back. It has no `__init__`, which would slow every acquire.
    """

    __slots__ = ("_cancels_before", "_task", "abort", "loop", "on_idle_abort", "permit", "timer")
    abort: int | None
    """The ending, once the call must stop."""
    on_idle_abort: Callable[[], object] | None
    """Stops a call that has no task inside it."""
    timer: TimerHandle | None
    loop: AbstractEventLoop
    """Set by `leave`. Until then it is the task's."""
    _task: ref[Task[Any]] | None

    def watch(self, permit: Permit) -> None:
        """The running task is inside the call from now until `leave`."""
        task = running_task() or _no_task()
        self.permit = permit
        self._task = ref(task)
        self._cancels_before = task.cancelling()
        self.abort = self.on_idle_abort = self.timer = None
        watching.add(self)
        # The loss may have been announced a moment ago.
        if permit.is_lost():
            self.note_loss()

    def enter(self) -> None:
        """The running task comes back inside a call that has not been aborted."""
        task = running_task() or _no_task()
        self._task, self._cancels_before = ref(task), task.cancelling()

    def limit_time(self, timeout: float, time_left: float) -> None:
        if (time := min(timeout, time_left)) < inf:
            ending = _endings.TIMED_OUT if time == timeout else _endings.PAST_DEADLINE
            self.timer = get_running_loop().call_later(time, self._stop, ending)

    def leave(self, error: BaseException | None) -> bool:
        """Says whether the error is this supervisor's cancellation, and no other's."""
        self.loop = get_running_loop()
        inside, self._task = self._task, None
        if self.abort is None or inside is None or (task := inside()) is None:
            return False
        return task.uncancel() <= self._cancels_before and isinstance(error, CancelledError)

    def end(self, ending: int) -> None:
        """Only the first call has an effect."""
        watching.discard(self)
        self.permit._end(ending if self.abort is None else self.abort)
        self.on_idle_abort = None
        if self.timer:
            self.timer.cancel()

    def call_soon(self, callback: Callable[[], object]) -> None:
        """From any thread. If the loop has closed, the call is over."""
        task = (inside := self._task) and inside()
        # There is neither if the task ended inside the block, in an async generator that another may resume.
        if loop := task.get_loop() if task else getattr(self, "loop", None):
            call_in(loop, callback, if_closed=lambda: self.end(_endings.CANCELLED))

    def note_loss(self) -> None:
        self.call_soon(lambda: self._stop(_endings.LEASE_LOST))

    def _stop(self, ending: int) -> None:
        if self.abort is None and self in watching:
            self.abort = ending
            if task := self._task and self._task():
                task.cancel()
            elif self.on_idle_abort:
                self.on_idle_abort()


def _no_task() -> Task[Any]:
    raise RuntimeError("an async call must run in an asyncio task")


def _check_all() -> None:
    for supervisor in watching.copy():
        if supervisor.permit.is_lost():
            supervisor.note_loss()


_threads.listeners[_LOSS_TOKEN] = _check_all
_threads.wakes.announce_losses(_LOSS_TOKEN)
# A child must not reach its parent's event loops.
os.register_at_fork(after_in_child=watching.clear)
