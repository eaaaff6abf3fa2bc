"""Drives a native wait from a thread or from an asyncio task."""

import asyncio
import threading
from collections.abc import Callable
from typing import TypeAlias

from . import _native, _threads
from ._loops import call_in

Start: TypeAlias = Callable[[_native.Queue, int], _native.Task]
Answer: TypeAlias = _native.Permit | _native.Refusal | bool


def block_on(start: Start) -> Answer:
    """It sleeps on a lock, which frees the GIL and lets a signal through."""
    _threads.start()
    news = threading.Lock()
    token = id(news)
    news.acquire()

    def wake() -> None:
        # Only one thread calls this.
        if news.locked():
            news.release()

    task = start(_threads.wakes, token)
    try:
        _threads.listeners[token] = wake
        while (answer := task.poll()) is None:
            news.acquire()
        return answer
    finally:
        task.cancel()
        _threads.listeners.pop(token, None)


async def wait_on(start: Start) -> Answer:
    _threads.start()
    loop = asyncio.get_running_loop()
    news = _News(loop)
    token = id(news)
    task = start(_threads.wakes, token)

    def give_up() -> None:
        task.cancel()
        _threads.listeners.pop(token, None)

    try:
        # If the loop is closed with this task still in it, nobody would ever take the permit that came for it.
        _threads.listeners[token] = lambda: call_in(loop, news.resume, if_closed=give_up)
        while (answer := task.poll()) is None:
            await news.next()
        return answer
    finally:
        give_up()


class _News:
    """Each wake is handled in the loop, so it cannot fall between a poll and the `next` after it."""

    __slots__ = ("_future", "_loop")

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._future: asyncio.Future[None] | None = None

    def next(self) -> asyncio.Future[None]:
        self._future = self._loop.create_future()
        return self._future

    def resume(self) -> None:
        if self._future and not self._future.done():
            self._future.set_result(None)
