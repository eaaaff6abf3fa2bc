"""Response bodies that hold a permit, for httpx and for httpx2. `library` is one of those modules."""

import asyncio
import functools
from collections.abc import AsyncIterator, Iterator
from typing import Any

from . import _endings, _threads
from ._errors import Aborted
from ._native import Permit
from ._supervisor import Supervisor

# An event loop holds its tasks only weakly.
_closing: set[asyncio.Task[None]] = set()


def ending_of(library: Any, error: BaseException) -> int:
    return _endings.TIMED_OUT if isinstance(error, library.ReadTimeout) else _endings.of_error(error)


class Body:
    """Nothing can interrupt a read, so it notices a lost lease between chunks."""

    def __init__(self, library: Any, stream: Any, permit: Permit) -> None:
        self._library, self._stream, self._permit = library, stream, permit
        self._is_closed = False

    def __iter__(self) -> Iterator[bytes]:
        try:
            for chunk in self._stream:
                if self._permit.is_lost():
                    self._close(_endings.LEASE_LOST)
                    raise _read_error(self._library, _endings.LEASE_LOST)
                yield chunk
        except BaseException as error:
            self._close(ending_of(self._library, error))
            raise
        self._close(_endings.COMPLETED)

    def close(self) -> None:
        self._close(_endings.CANCELLED)

    def __del__(self) -> None:
        if not self._is_closed:
            _threads.do_later(self.close)

    def _close(self, ending: int) -> None:
        if not self._is_closed:
            self._is_closed = True
            try:
                self._stream.close()
            finally:
                self._permit._end(ending)


class AsyncBody:
    """If the call is aborted, it closes its connection even if nobody is reading."""

    def __init__(self, library: Any, stream: Any, supervisor: Supervisor) -> None:
        self._library, self._stream, self._supervisor = library, stream, supervisor
        # Nothing that the supervisor holds may lead back here, or a body that is forgotten would never be collected.
        supervisor.on_idle_abort = functools.partial(_close_soon, stream, supervisor)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        chunks = aiter(self._stream)
        while (chunk := await self._read(chunks)) is not None:
            yield chunk

    async def aclose(self) -> None:
        await _close(self._stream, self._supervisor, _endings.CANCELLED)

    def __del__(self) -> None:
        if close_soon := self._supervisor.on_idle_abort:
            self._supervisor.call_soon(close_soon)

    async def _read(self, chunks: AsyncIterator[bytes]) -> bytes | None:
        supervisor = self._supervisor
        if supervisor.abort is not None:
            raise _read_error(self._library, supervisor.abort)
        supervisor.enter()
        try:
            chunk = await anext(chunks, None)
        except BaseException as error:
            is_aborted = supervisor.leave(error)
            await _close(self._stream, supervisor, ending_of(self._library, error))
            if is_aborted and supervisor.abort is not None:
                raise _read_error(self._library, supervisor.abort)
            raise
        supervisor.leave(None)
        if chunk is None or supervisor.abort is not None:
            await _close(self._stream, supervisor, _endings.COMPLETED)
        return chunk


def _close_soon(stream: Any, supervisor: Supervisor) -> None:
    task = supervisor.loop.create_task(_close(stream, supervisor, _endings.CANCELLED))
    _closing.add(task)
    task.add_done_callback(_closing.discard)
    # A loop that is ending may cancel the task before it has begun, or never run it.
    task.add_done_callback(lambda _: supervisor.end(_endings.CANCELLED))
    supervisor.call_soon(lambda: None)


async def _close(stream: Any, supervisor: Supervisor, ending: int) -> None:
    if supervisor.on_idle_abort:
        supervisor.on_idle_abort = None
        try:
            await stream.aclose()
        finally:
            supervisor.end(ending)


def _read_error(library: Any, ending: int) -> BaseException:
    """The library's own error, which its users already handle."""
    aborted = Aborted(_endings.abort_reason(ending))
    error: BaseException = library.ReadError(str(aborted))
    error.__cause__ = aborted
    return error
