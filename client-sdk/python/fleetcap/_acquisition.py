"""One call's way to a permit."""

import warnings
from collections.abc import Generator
from time import monotonic
from types import TracebackType
from typing import Any, Protocol

from . import _endings, _native, _waits
from ._errors import Aborted, Refused
from ._native import Permit
from ._supervisor import Supervisor, watching


class Acquisition(Protocol):
    """What `Bulkhead.acquire` returns. Use it once, with `with`, `async with` or `await`: until then it has no permit."""

    def __enter__(self) -> Permit: ...

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None: ...

    async def __aenter__(self) -> Permit: ...

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None: ...

    def __await__(self) -> Generator[Any, None, Permit]: ...


class Call(Supervisor):
    """An `Acquisition`. It is its own supervisor, since making another object would slow every acquire."""

    __slots__ = ("bulkhead", "times")
    bulkhead: _native.Bulkhead | None
    """Until it is used."""
    times: tuple[float, float] | None
    """Its timeout and its deadline."""

    def __enter__(self) -> Permit:
        bulkhead, self.bulkhead = self.bulkhead or _used_twice(), None
        self.permit = permit = bulkhead.take_idle() or permit_in(_waits.block_on(bulkhead.acquire))
        return permit

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.permit.__exit__(kind, error, traceback)

    async def __aenter__(self) -> Permit:
        bulkhead, self.bulkhead = self.bulkhead or _used_twice(), None
        permit = bulkhead.take_idle() or permit_in(await _waits.wait_on(bulkhead.acquire))
        self.watch(permit)
        if self.times:
            self.limit_time(self.times[0], self.times[1] - monotonic())
        return permit

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None and self.abort is None and self.timer is None:
            watching.discard(self)
            return self.permit.release()
        self.end(_endings.COMPLETED if error is None else _endings.of_error(error))
        if self.abort is not None and self.leave(error):
            raise Aborted(_endings.abort_reason(self.abort)) from error

    def __await__(self) -> Generator[Any, None, Permit]:
        """Gives a permit that the caller must release. Nothing cancels its call."""
        bulkhead, self.bulkhead = self.bulkhead or _used_twice(), None
        return bulkhead.take_idle() or permit_in((yield from _waits.wait_on(bulkhead.acquire).__await__()))

    def __del__(self) -> None:
        # Someone who is used to a Semaphore would otherwise make calls with no permit, and never know.
        if self.bulkhead:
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
