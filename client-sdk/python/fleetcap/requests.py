"""An adapter for `requests` that makes each request under a permit."""

import io
from collections.abc import Generator, Iterable
from http import HTTPStatus
from typing import Any, cast

import requests
import requests.adapters
import urllib3

from . import _endings, _http, _native
from ._bulkhead import Bulkhead
from ._errors import Aborted

__all__ = ["Adapter", "settle"]


class Adapter(requests.adapters.HTTPAdapter):
    """Holds a permit until the response's body has been read or closed. A refusal becomes a response.

    `select` adjusts the bulkhead for each request. Other arguments are `HTTPAdapter`'s, except `max_retries`.
    """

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
    _is_streaming = False

    def stream(self, *args: Any, **kwargs: Any) -> Generator[bytes, None, None]:
        permit, chunks = self.fleetcap_permit, super().stream(*args, **kwargs)
        while (chunk := self._next_of(chunks)) is not None:
            if permit.is_lost():
                super().close()
                permit._end(_endings.LEASE_LOST)
                aborted = Aborted("lease_lost")
                raise requests.ConnectionError(str(aborted)) from aborted
            yield chunk
        permit.release()

    def release_conn(self) -> None:
        """urllib3 calls it at the end of the body, and also when a read fails."""
        super().release_conn()
        if not self._is_streaming:
            is_whole = self.isclosed() and not self.length_remaining
            self.fleetcap_permit._end(_endings.COMPLETED if is_whole else _endings.CANCELLED)

    def close(self) -> None:
        """Collecting the response calls it too."""
        is_whole = self.isclosed()
        super().close()
        if not self._is_streaming:
            self.fleetcap_permit._end(_endings.COMPLETED if is_whole else _endings.CANCELLED)

    def _next_of(self, chunks: Generator[bytes, None, None]) -> bytes | None:
        self._is_streaming = True
        try:
            return next(chunks, None)
        except BaseException as error:
            self.fleetcap_permit._end(_ending_of(error))
            raise
        finally:
            self._is_streaming = False


def _ending_of(error: BaseException) -> int:
    is_timeout = isinstance(error, requests.ReadTimeout | urllib3.exceptions.ReadTimeoutError)
    return _endings.TIMED_OUT if is_timeout else _endings.of_error(error)
