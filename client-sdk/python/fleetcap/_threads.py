"""The package's two threads in each process. Native threads never call Python, so these fetch their news."""

import logging
import os
import select
import threading
from collections import deque
from collections.abc import Callable

from . import _native

_LEVELS = {"info": logging.INFO, "warning": logging.WARNING, "error": logging.ERROR}

logger = logging.getLogger("fleetcap")

wakes = _native.Queue()
listeners: dict[int, Callable[[], None]] = {}
"""By token on `wakes`. They must not block, since a call that has lost its lease waits behind them."""

_chores = _native.Queue()
_chores.announce_logs(0)
_to_do: deque[Callable[[], object]] = deque()


def start() -> None:
    """Starts both, unless this process has them."""
    if (file := wakes.claim()) is not None:
        try:
            if (chores_file := _chores.claim()) is not None:
                _start("fleetcap-chores", _chores, chores_file, _do_chores)
        finally:
            _start("fleetcap-wakes", wakes, file, _wake)


def do_later(chore: Callable[[], object]) -> None:
    """For a finalizer, which may run while its thread holds any lock."""
    _to_do.append(chore)
    _chores.push(0)


def write_logs() -> None:
    while line := _chores.next_log():
        logger.log(_LEVELS[line[0]], "%s", line[1])


def _start(name: str, queue: _native.Queue, file: int, handle: Callable[[int], None]) -> None:
    def run() -> None:
        poll, process = select.poll(), os.getpid()
        poll.register(file, select.POLLIN)
        # Under gevent this is a greenlet, and a forked child has a copy of it.
        while poll.poll() and os.getpid() == process:
            for token in queue.take():
                try:
                    handle(token)
                except Exception:
                    logger.exception("%s carries on after an error", name)

    try:
        threading.Thread(target=run, name=name, daemon=True).start()
    except BaseException:
        queue.unclaim()
        raise


def _wake(token: int) -> None:
    if listener := listeners.get(token):
        listener()


def _do_chores(_token: int) -> None:
    write_logs()
    while _to_do:
        _to_do.popleft()()
