"""One call's way to a permit."""

import warnings
from collections.abc import Generator
from math import inf
from time import monotonic
from types import TracebackType
from typing import Any

from . import _endings, _native, _waits
from ._errors import Aborted, Refused
from ._native import Permit
from ._supervisor import Supervisor


class Acquisition:
    """What `Bulkhead.acquire` returns. Use it once, with `with`, `async with` or `await`: until then it has no permit."""

    __module__ = "fleetcap"
    __slots__ = ("_bulkhead", "_deadline", "_permit", "_supervisor", "_timeout")
    _permit: Permit
    _supervisor: Supervisor

    def __init__(self, bulkhead: _native.Bulkhead, timeout: float = inf, deadline: float = inf) -> None:
        self._bulkhead: _native.Bulkhead | None = bulkhead
        self._timeout = timeout
        self._deadline = deadline

    def __enter__(self) -> Permit:
        bulkhead, self._bulkhead = self._bulkhead or _used_twice(), None
        self._permit = permit = bulkhead.take_idle() or permit_in(_waits.block_on(bulkhead.acquire))
        return permit

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._permit.__exit__(kind, error, traceback)

    async def __aenter__(self) -> Permit:
        bulkhead, self._bulkhead = self._bulkhead or _used_twice(), None
        permit = bulkhead.take_idle() or permit_in(await _waits.wait_on(bulkhead.acquire))
        self._supervisor = Supervisor(permit)
        if self._timeout < inf or self._deadline < inf:
            self._supervisor.limit_time(self._timeout, self._deadline - monotonic())
        return permit

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        supervisor = self._supervisor
        supervisor.end(_endings.COMPLETED if error is None else _endings.of_error(error))
        if supervisor.abort is not None and supervisor.leave(error):
            raise Aborted(_endings.abort_reason(supervisor.abort)) from error

    def __await__(self) -> Generator[Any, None, Permit]:
        """Gives a permit that the caller must release. Nothing cancels its call."""
        bulkhead, self._bulkhead = self._bulkhead or _used_twice(), None
        return bulkhead.take_idle() or permit_in((yield from _waits.wait_on(bulkhead.acquire).__await__()))

    def __del__(self) -> None:
        # Someone who is used to a Semaphore would otherwise make calls with no permit, and never know.
        if self._bulkhead:
            advice = "use it with `with`, `async with` or `await`, or call acquire_blocking()"
            warnings.warn(f"acquire() took no permit; {advice}", RuntimeWarning, stacklevel=2)


def permit_in(answer: _waits.Answer) -> Permit:
    check(answer)
    assert isinstance(answer, Permit)
    return answer


def check(answer: _waits.Answer) -> None:
    if isinstance(answer, _native.Refusal):
        raise Refused(*answer.fields())


def _used_twice() -> _native.Bulkhead:
    raise RuntimeError("this acquire() has been used; call it again for each permit")
