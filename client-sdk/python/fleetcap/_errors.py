"""Why a call was not made, or not finished."""

from . import _native


class Refused(Exception):
    """A call was refused, and so never made."""

    reason: str
    """The word used in metrics, such as `full` or `no_lease`. Later releases may add some."""
    limit: str
    """The limit that refused: the bulkhead's own, or one of its links."""
    cap: str | None
    """Which cap the call met, if it met one: `limit`, `class`, `key` or `pod`."""
    retry_after: float | None
    """For a pause or a rate: in how many seconds there should be room."""

    def __init__(
        self, message: str, reason: str, limit: str, cap: str | None = None, retry_after: float | None = None
    ) -> None:
        # With all its arguments, it can be pickled.
        super().__init__(message, reason, limit, cap, retry_after)
        self.reason, self.limit, self.cap, self.retry_after = reason, limit, cap, retry_after

    def __str__(self) -> str:
        return str(self.args[0])


class Aborted(Exception):
    """fleetcap cancelled a call that had begun. The other side may have acted on it."""

    reason: str
    """`timed_out` or `lease_lost`."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason
        self._message = _native.abort_message(reason)

    def __str__(self) -> str:
        return self._message


Refused.__module__ = Aborted.__module__ = "fleetcap"
