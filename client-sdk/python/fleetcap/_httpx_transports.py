"""Sends a request under a permit, for httpx and for httpx2. `library` is one of those modules."""

from math import inf
from typing import Any

from . import _endings, _http, _httpx_bodies, _native
from ._supervisor import Supervisor

_PERMIT = "fleetcap_permit"


def send(library: Any, body: type[_httpx_bodies.Body], gate: _http.Gate[Any], transport: Any, request: Any) -> Any:
    permit = _http.admit_blocking(gate.bulkhead_for(request))
    if isinstance(permit, _native.Refusal):
        return _response(library, *permit.reply())
    try:
        response = transport.handle_request(request)
    except BaseException as error:
        permit._end(_httpx_bodies.ending_of(library, error))
        raise
    _read_head(gate, permit, response)
    if response.is_closed:
        permit.release()
    else:
        response.stream = body(library, response.stream, permit)
    return response


async def send_async(
    library: Any, body: type[_httpx_bodies.AsyncBody], gate: _http.Gate[Any], transport: Any, request: Any
) -> Any:
    bulkhead = gate.bulkhead_for(request)
    permit = await _http.admit(bulkhead)
    if isinstance(permit, _native.Refusal):
        return _response(library, *permit.reply())
    supervisor = Supervisor()
    supervisor.watch(permit)
    supervisor.limit_time(inf if bulkhead._timeout is None else bulkhead._timeout, inf)
    try:
        response = await transport.handle_async_request(request)
    except BaseException as error:
        supervisor.end(_httpx_bodies.ending_of(library, error))
        if supervisor.abort is not None and supervisor.leave(error):
            return _response(library, *_native.abort_reply(_endings.abort_reason(supervisor.abort)))
        raise
    supervisor.leave(None)
    _read_head(gate, permit, response)
    if response.is_closed:
        supervisor.end(_endings.COMPLETED)
    else:
        response.stream = body(library, response.stream, supervisor)
        # The transport swallowed the cancellation.
        if supervisor.abort is not None:
            await response.stream.aclose()
    return response


def settle(response: Any, actual: int) -> None:
    if permit := response.extensions.get(_PERMIT):
        permit.settle(actual)


def _read_head(gate: _http.Gate[Any], permit: _native.Permit, response: Any) -> None:
    gate.read(permit, response.status_code, response.headers.raw)
    response.extensions = {**response.extensions, _PERMIT: permit}


def _response(library: Any, status: int, headers: list[tuple[str, str]], body: bytes) -> Any:
    """As a stream, since a client times only a response that it closes itself."""
    return library.Response(status, headers=headers, stream=library.ByteStream(body))
