"""Cancels an asyncio call when its lease is lost or its time is up."""

import sys
from asyncio import CancelledError, Task, TimerHandle, current_task, get_running_loop
from collections.abc import Callable
from math import inf
from typing import Any
from weakref import ref

from . import _endings
from ._native import Permit
from ._threads import listeners, new_token, start, wakes
from ._waits import call_in


class Supervisor:
    """Watches one permit until `end`. The task that makes it is inside the call until `leave`.

    It holds that task weakly, so that one which is abandoned is collected, and so gives its permit back.
    """

    __slots__ = ("_task", "_timer", "_token", "abort", "loop", "on_idle_abort", "permit")

    def __init__(self, permit: Permit) -> None:
        self.permit = permit
        self.abort: int | None = None
        """The ending, once the call must stop."""
        self.on_idle_abort: Callable[[], object] | None = None
        """Stops a call that has no task inside it."""
        self.loop = loop = get_running_loop()
        task = current_task(loop)
        self._task: ref[Task[Any]] | None = None if task is None else ref(task)
        self._timer: TimerHandle | None = None
        self._token = token = new_token()
        start()
        listeners[token] = self._wake
        if permit._poll_loss(wakes, token):
            self._wake()

    def limit_time(self, timeout: float, time_left: float) -> None:
        if (time := min(timeout, time_left)) < inf:
            ending = _endings.TIMED_OUT if time == timeout else _endings.PAST_DEADLINE
            self._timer = self.loop.call_later(time, self._stop, ending)

    def enter(self) -> None:
        """The call must not have been aborted."""
        task = current_task(self.loop)
        self._task = None if task is None else ref(task)

    def leave(self, error: BaseException | None) -> bool:
        """Says whether the error is this supervisor's cancellation, and no other's."""
        inside, self._task = self._task, None
        if self.abort is None or inside is None or (task := inside()) is None:
            return False
        is_only_ours = True
        if sys.version_info >= (3, 11):
            is_only_ours = task.uncancel() == 0
        return is_only_ours and isinstance(error, CancelledError)

    def end(self, ending: int) -> None:
        """Only the first call has an effect."""
        listeners.pop(self._token, None)
        self.permit._end(ending if self.abort is None else self.abort)
        self.on_idle_abort = None
        if self._timer:
            self._timer.cancel()

    def _wake(self) -> None:
        call_in(self.loop, self._check_lease)

    def _check_lease(self) -> None:
        if self.permit._poll_loss(wakes, self._token):
            self._stop(_endings.LEASE_LOST)

    def _stop(self, ending: int) -> None:
        if self.abort is None:
            self.abort = ending
            if task := self._task and self._task():
                task.cancel()
            elif self.on_idle_abort:
                self.on_idle_abort()
