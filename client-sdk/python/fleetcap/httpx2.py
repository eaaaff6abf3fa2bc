"""Transports for `httpx2` that make each request under a permit."""

from collections.abc import Iterable

import httpx2

from . import _http, _httpx_bodies, _httpx_transports
from ._bulkhead import Bulkhead

__all__ = ["AsyncTransport", "Transport", "settle"]


class Transport(httpx2.BaseTransport):
    """Holds a permit until the response's body has been read or closed. A refusal becomes a response.

    `transport` makes the requests, and `select` adjusts the bulkhead for each.
    """

    def __init__(
        self,
        bulkhead: Bulkhead,
        transport: httpx2.BaseTransport | None = None,
        *,
        select: _http.Select[httpx2.Request] | None = None,
        pushback_statuses: Iterable[int] | None = None,
        settle_header: str | None = None,
    ) -> None:
        self._gate = _http.Gate(bulkhead, select, pushback_statuses, settle_header)
        self._transport = transport or httpx2.HTTPTransport()

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        response: httpx2.Response = _httpx_transports.send(httpx2, _Body, self._gate, self._transport, request)
        return response

    def close(self) -> None:
        self._transport.close()


class AsyncTransport(httpx2.AsyncBaseTransport):
    """`Transport` for asyncio. A lost lease or the bulkhead's timeout cancels the request."""

    def __init__(
        self,
        bulkhead: Bulkhead,
        transport: httpx2.AsyncBaseTransport | None = None,
        *,
        select: _http.Select[httpx2.Request] | None = None,
        pushback_statuses: Iterable[int] | None = None,
        settle_header: str | None = None,
    ) -> None:
        self._gate = _http.Gate(bulkhead, select, pushback_statuses, settle_header)
        self._transport = transport or httpx2.AsyncHTTPTransport()

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        sending = _httpx_transports.send_async(httpx2, _AsyncBody, self._gate, self._transport, request)
        response: httpx2.Response = await sending
        return response

    async def aclose(self) -> None:
        await self._transport.aclose()


def settle(response: httpx2.Response, actual: int) -> None:
    """`Permit.settle` for the call that got this response. It does nothing for a refusal."""
    _httpx_transports.settle(response, actual)


class _Body(_httpx_bodies.Body, httpx2.SyncByteStream):
    pass


class _AsyncBody(_httpx_bodies.AsyncBody, httpx2.AsyncByteStream):
    pass
