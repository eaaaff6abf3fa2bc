"""For testing an application's refusal and lease-loss paths with no cluster."""

from . import _native
from ._bulkhead import Bulkhead
from ._client import Client

__all__ = ["FakeLimit"]


class FakeLimit:
    """A limit that a test controls. Its bulkheads are real ones, but classes, keys and costs make no difference."""

    client: Client
    """It has this limit and no other."""
    bulkhead: Bulkhead
    """With the default settings."""

    def __init__(self, name: str, max_concurrent: int) -> None:
        self._native = _native.FakeLimit(name, max_concurrent)
        self.client = Client._around(self._native.client())
        self.bulkhead = self.client.bulkhead(name)

    def in_flight(self) -> int:
        """How many permits are held. One whose call raised an exception comes back about a millisecond later."""
        return self._native.in_flight()

    def set_max_concurrent(self, max_concurrent: int) -> None:
        self._native.set_max_concurrent(max_concurrent)

    def refuse_with(self, reason: str) -> None:
        """Refuses every new or waiting call, until `recover`."""
        self._native.refuse_with(reason)

    def lose_lease(self) -> None:
        """Ends running calls as a lost lease does, and refuses new ones with `no_lease`."""
        self._native.lose_lease()

    def recover(self) -> None:
        self._native.recover()
