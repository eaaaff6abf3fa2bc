"""Middleware that caps the requests which a fleet of ASGI servers handles at once."""

from collections.abc import Awaitable, Callable, Iterable, MutableMapping
from math import inf
from typing import Any, TypeAlias

from . import _endings, _http, _native
from ._bulkhead import Bulkhead
from ._errors import Aborted
from ._supervisor import Supervisor

__all__ = ["Middleware"]

_Message: TypeAlias = MutableMapping[str, Any]
_Receive: TypeAlias = Callable[[], Awaitable[_Message]]
_Send: TypeAlias = Callable[[_Message], Awaitable[None]]
_App: TypeAlias = Callable[[_Message, _Receive, _Send], Awaitable[None]]


class Middleware:
    """Holds a permit for each HTTP request until its response has been sent, and answers those that are refused.

    `select` adjusts the bulkhead for a request's scope. Requests for `exempt_paths`, such as probes, take no permit, and
    nor do WebSockets. A lost lease or the bulkhead's timeout cancels the request.
    """

    def __init__(
        self,
        app: _App,
        bulkhead: Bulkhead,
        *,
        select: _http.Select[_Message] | None = None,
        exempt_paths: Iterable[str] = (),
        pushback_statuses: Iterable[int] | None = None,
        settle_header: str | None = None,
    ) -> None:
        self._app = app
        self._exempt_paths = {exempt_paths} if isinstance(exempt_paths, str) else set(exempt_paths)
        self._gate = _http.Gate(bulkhead, select, pushback_statuses, settle_header)

    async def __call__(self, scope: _Message, receive: _Receive, send: _Send) -> None:
        if scope["type"] != "http" or self._is_exempt(scope):
            return await self._app(scope, receive, send)
        bulkhead = self._gate.bulkhead_for(scope)
        permit = await _http.admit(bulkhead)
        if isinstance(permit, _native.Refusal):
            return await _reply(send, *permit.reply())
        supervisor, has_begun = Supervisor(), False
        supervisor.watch(permit)
        supervisor.limit_time(inf if bulkhead._timeout is None else bulkhead._timeout, inf)

        async def send_and_note(message: _Message) -> None:
            nonlocal has_begun
            if message["type"] == "http.response.start":
                has_begun = True
                message = {**message, "headers": [tuple(header) for header in message.get("headers", ())]}
                self._gate.read(permit, message["status"], message["headers"])
            await send(message)
            # The app may go on to background work.
            if message["type"] == "http.response.body" and not message.get("more_body"):
                supervisor.end(_endings.COMPLETED)

        try:
            await self._app(scope, receive, send_and_note)
        except BaseException as error:
            supervisor.end(_endings.of_error(error))
            if supervisor.abort is None or not supervisor.leave(error):
                raise
            reason = _endings.abort_reason(supervisor.abort)
            if has_begun:
                # The server then drops the connection, so that the caller sees that the body is cut short.
                raise Aborted(reason) from error
            await _reply(send, *_native.abort_reply(reason))
        else:
            supervisor.end(_endings.COMPLETED)
            supervisor.leave(None)

    def _is_exempt(self, scope: _Message) -> bool:
        """Behind a proxy, a server may put its root path before the app's own."""
        return not self._exempt_paths.isdisjoint(
            [scope["path"], scope["path"].removeprefix(scope.get("root_path", ""))]
        )


async def _reply(send: _Send, status: int, headers: list[tuple[str, str]], body: bytes) -> None:
    encoded = [(name.encode(), value.encode()) for name, value in [*headers, ("content-length", str(len(body)))]]
    await send({"type": "http.response.start", "status": status, "headers": encoded})
    await send({"type": "http.response.body", "body": body})
