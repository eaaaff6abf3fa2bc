"""Transports for `httpx` that make each request under a permit."""

from collections.abc import Iterable

import httpx

from . import _http, _httpx_bodies, _httpx_transports
from ._bulkhead import Bulkhead

__all__ = ["AsyncTransport", "Transport", "settle"]


class Transport(httpx.BaseTransport):
    """Holds a permit until the response's body has been read or closed. A refusal becomes a response.

    `transport` makes the requests, and `select` adjusts the bulkhead for each.
    """

    def __init__(
        self,
        bulkhead: Bulkhead,
        transport: httpx.BaseTransport | None = None,
        *,
        select: _http.Select[httpx.Request] | None = None,
        pushback_statuses: Iterable[int] | None = None,
        settle_header: str | None = None,
    ) -> None:
        self._gate = _http.Gate(bulkhead, select, pushback_statuses, settle_header)
        self._transport = transport or httpx.HTTPTransport()

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        response: httpx.Response = _httpx_transports.send(httpx, _Body, self._gate, self._transport, request)
        return response

    def close(self) -> None:
        self._transport.close()


class AsyncTransport(httpx.AsyncBaseTransport):
    """`Transport` for asyncio. A lost lease or the bulkhead's timeout cancels the request."""

    def __init__(
        self,
        bulkhead: Bulkhead,
        transport: httpx.AsyncBaseTransport | None = None,
        *,
        select: _http.Select[httpx.Request] | None = None,
        pushback_statuses: Iterable[int] | None = None,
        settle_header: str | None = None,
    ) -> None:
        self._gate = _http.Gate(bulkhead, select, pushback_statuses, settle_header)
        self._transport = transport or httpx.AsyncHTTPTransport()

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        sending = _httpx_transports.send_async(httpx, _AsyncBody, self._gate, self._transport, request)
        response: httpx.Response = await sending
        return response

    async def aclose(self) -> None:
        await self._transport.aclose()


def settle(response: httpx.Response, actual: int) -> None:
    """`Permit.settle` for the call that got this response. It does nothing for a refusal."""
    _httpx_transports.settle(response, actual)


class _Body(_httpx_bodies.Body, httpx.SyncByteStream):
    pass


class _AsyncBody(_httpx_bodies.AsyncBody, httpx.AsyncByteStream):
    pass
