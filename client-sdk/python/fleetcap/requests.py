"""An adapter for `requests` that makes each request under a permit."""

import io
from collections.abc import Callable, Generator, Iterable
from http import HTTPStatus
from typing import Any, TypeVar, cast

import requests
import requests.adapters
import urllib3

from . import _endings, _http, _native
from ._bulkhead import Bulkhead
from ._errors import Aborted

__all__ = ["Adapter", "settle"]

_Result = TypeVar("_Result")


class Adapter(requests.adapters.HTTPAdapter):
    """Holds a permit until the response's body has been read or closed. A refusal becomes a response.

    `select` adjusts the bulkhead for each request. Other arguments are `HTTPAdapter`'s, except `max_retries`.
    """

    # What a copy of the session gets.
    __attrs__ = [*requests.adapters.HTTPAdapter.__attrs__, "_gate"]  # noqa: RUF012

    def __init__(
        self,
        bulkhead: Bulkhead,
        *,
        select: _http.Select[requests.PreparedRequest] | None = None,
        pushback_statuses: Iterable[int] | None = None,
        settle_header: str | None = None,
        **kwargs: Any,
    ) -> None:
        if kwargs.get("max_retries"):
            raise ValueError("max_retries would make several calls on one permit; retry around the request instead")
        super().__init__(**kwargs)
        self._gate = _http.Gate(bulkhead, select, pushback_statuses, settle_header)

    def send(self, request: requests.PreparedRequest, *args: Any, **kwargs: Any) -> requests.Response:
        permit = _http.admit_blocking(self._gate.bulkhead_for(request))
        if isinstance(permit, _native.Refusal):
            status, headers, body = permit.reply()
            reason = HTTPStatus(status).phrase
            raw = urllib3.HTTPResponse(io.BytesIO(body), dict(headers), status, reason=reason, preload_content=False)
            return self.build_response(request, raw)
        try:
            response = super().send(request, *args, **kwargs)
        except BaseException as error:
            permit._end(_ending_of(error))
            raise
        # urllib3 offers no hook, and a wrapper would not be the file that users expect.
        response.raw.__class__ = _Body
        cast(_Body, response.raw).fleetcap_permit = permit
        lines = [(name.encode(), value.encode()) for name, value in response.raw.headers.items()]
        self._gate.read(permit, response.status_code, lines)
        return response


def settle(response: requests.Response, actual: int) -> None:
    """`Permit.settle` for the call that got this response. It does nothing for a refusal."""
    if isinstance(response.raw, _Body):
        response.raw.fleetcap_permit.settle(actual)


class _Body(urllib3.HTTPResponse):
    """Nothing can interrupt a read, so it notices a lost lease between chunks."""

    fleetcap_permit: _native.Permit
    _is_reading = False

    def stream(self, *args: Any, **kwargs: Any) -> Generator[bytes, None, None]:
        chunks = super().stream(*args, **kwargs)
        while (chunk := self._supervised(next, chunks, None)) is not None:
            yield chunk

    def read(self, *args: Any, **kwargs: Any) -> bytes:
        return self._supervised(super().read, *args, **kwargs)

    def read1(self, *args: Any, **kwargs: Any) -> bytes:
        return self._supervised(super().read1, *args, **kwargs)

    def release_conn(self) -> None:
        super().release_conn()
        self._note_left()

    def close(self) -> None:
        """Collecting the response calls it too."""
        super().close()
        self._note_left()

    def _note_left(self) -> None:
        """During a read, urllib3 does the same for a body that is whole as for one that has failed."""
        if not self._is_reading:
            self.fleetcap_permit._end(_endings.COMPLETED if self.length_remaining == 0 else _endings.CANCELLED)

    def _supervised(self, read: Callable[..., _Result], /, *args: Any, **kwargs: Any) -> _Result:
        if self._is_reading:
            return read(*args, **kwargs)
        permit, self._is_reading = self.fleetcap_permit, True
        try:
            result = read(*args, **kwargs)
        except BaseException as error:
            permit._end(_ending_of(error))
            raise
        finally:
            self._is_reading = False
        if self.isclosed():
            permit.release()
        elif permit.is_lost():
            super().close()
            permit._end(_endings.LEASE_LOST)
            aborted = Aborted("lease_lost")
            raise requests.ConnectionError(str(aborted)) from aborted
        return result


def _ending_of(error: BaseException) -> int:
    is_timeout = isinstance(error, requests.ReadTimeout | urllib3.exceptions.ReadTimeoutError)
    return _endings.TIMED_OUT if is_timeout else _endings.of_error(error)
