"""Finds the running task, and calls into an event loop from another thread."""

import asyncio
import contextlib
import os
import sys
from collections.abc import Callable
from threading import get_ident
from typing import Any

if sys.version_info >= (3, 12):
    running_task = asyncio.current_task
else:
    _last_loop: list[Any] = [None]
    _tasks: dict[Any, asyncio.Task[Any]] = vars(asyncio.tasks)["_current_tasks"]
    os.register_at_fork(after_in_child=lambda: _last_loop.__setitem__(0, None))

    def running_task() -> asyncio.Task[Any] | None:
        """This version's `current_task` makes a system call, which takes longer than the native acquire."""
        loop = _last_loop[0]
        if getattr(loop, "_thread_id", None) != get_ident():
            loop = _last_loop[0] = asyncio.get_running_loop()
        return _tasks.get(loop)


def call_in(
    loop: asyncio.AbstractEventLoop, callback: Callable[[], object], *, if_closed: Callable[[], object]
) -> None:
    """From any thread. `if_closed` runs instead if the loop is closed before it gets to the callback."""
    with contextlib.suppress(RuntimeError):
        loop.call_soon_threadsafe(_Callback(callback, if_closed))


class _Callback:
    """A loop that closes drops its callbacks, and says nothing."""

    __slots__ = ("_callback", "_if_dropped")

    def __init__(self, callback: Callable[[], object], if_dropped: Callable[[], object]) -> None:
        self._callback = callback
        self._if_dropped: Callable[[], object] | None = if_dropped

    def __call__(self) -> None:
        self._if_dropped = None
        self._callback()

    def __del__(self) -> None:
        if self._if_dropped:
            self._if_dropped()
