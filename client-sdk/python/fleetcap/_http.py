"""What the transports, the adapter and the middleware share."""

from collections.abc import Callable, Iterable
from typing import Generic, TypeAlias, TypeVar

from . import _native, _waits
from ._bulkhead import Bulkhead
from ._settings import as_text

Request = TypeVar("Request")
Select: TypeAlias = Callable[[Request, Bulkhead], Bulkhead]


class Gate(Generic[Request]):
    """Admits requests, and reads the heads of their responses."""

    def __init__(
        self,
        bulkhead: Bulkhead,
        select: Select[Request] | None,
        pushback_statuses: Iterable[int] | None,
        settle_header: str | None,
    ) -> None:
        self._bulkhead, self._select = bulkhead, select
        statuses = None if pushback_statuses is None else ",".join(f"{code:d}" for code in pushback_statuses)
        self.read = _native.ResponseReader(
            as_text({"pushback_statuses": statuses, "settle_header": settle_header})
        ).read

    def __deepcopy__(self, _: object) -> "Gate[Request]":
        """Nothing in it changes."""
        return self

    def bulkhead_for(self, request: Request) -> Bulkhead:
        bulkhead = self._select(request, self._bulkhead) if self._select else self._bulkhead
        if not isinstance(bulkhead, Bulkhead):
            raise TypeError(f"select must return a Bulkhead, and not {type(bulkhead).__name__}")
        return bulkhead


def admit_blocking(bulkhead: Bulkhead) -> _native.Permit | _native.Refusal:
    return _admission(bulkhead._native.take_idle() or _waits.block_on(bulkhead._native.acquire))


async def admit(bulkhead: Bulkhead) -> _native.Permit | _native.Refusal:
    return _admission(bulkhead._native.take_idle() or await _waits.wait_on(bulkhead._native.acquire))


def _admission(answer: _waits.Answer) -> _native.Permit | _native.Refusal:
    assert not isinstance(answer, bool)
    return answer
