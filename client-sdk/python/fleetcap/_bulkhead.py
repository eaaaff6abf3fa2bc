"""A pod's handle on a limit."""

import functools
import inspect
from collections.abc import Callable
from datetime import timedelta
from math import inf
from time import monotonic
from typing import Any, TypeVar, cast

from . import _native, _threads, _waits
from ._acquisition import Acquisition, Call, check, permit_in
from ._native import Permit
from ._settings import Time, as_text, seconds

_DECORATOR_TIMEOUT = 60.0

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Bulkhead:
    """A pod's handle on a limit, from `Client.bulkhead`. Any thread and any event loop may use it."""

    __module__ = "fleetcap"
    __slots__ = ("_native", "_timeout")

    def __init__(self, native: _native.Bulkhead, timeout: float | None = None) -> None:
        self._native = native
        self._timeout = timeout

    def with_options(
        self,
        *,
        class_name: str | None = None,
        key: str | None = None,
        cost: int | None = None,
        queue_limit: int | None = None,
        max_wait: Time | None = None,
        borrow_wait: Time | None = None,
        timeout: Time | None = None,
        min_time_left: Time | None = None,
    ) -> "Bulkhead":
        """Another handle on the same permits, with these of `Client.bulkhead`'s settings changed."""
        settings = {
            "class": class_name,
            "key": key,
            "cost": cost,
            "queue_limit": queue_limit,
            "max_wait": max_wait,
            "borrow_wait": borrow_wait,
            "min_time_left": min_time_left,
        }
        native = self._native.with_settings(as_text(settings))
        return Bulkhead(native, self._timeout if timeout is None else seconds("timeout", timeout))

    def acquire(self, *, key: str | None = None, cost: int | None = None, time_left: Time | None = None) -> Acquisition:
        """Takes a permit for a `with` or an `async with` block, or raises `Refused`.

        `time_left` sets the call's deadline. An `async with` block is cancelled at that, at the bulkhead's timeout, and
        if the lease is lost, and then raises `Aborted`. A `with` block must check `Permit.is_lost` itself.
        """
        if key is None and cost is None and time_left is None and self._timeout is None:
            native, times = self._native, None
        else:
            native, deadline = self._for_call(key, cost, time_left)
            times = (inf if self._timeout is None else self._timeout, deadline)
        call = Call()
        call.bulkhead, call.times = native, times
        return call

    def acquire_blocking(
        self, *, key: str | None = None, cost: int | None = None, time_left: Time | None = None
    ) -> Permit:
        """Waits for a permit that the caller must release, or raises `Refused`."""
        return self.acquire(key=key, cost=cost, time_left=time_left).__enter__()

    def try_acquire(self, *, key: str | None = None, cost: int | None = None) -> Permit:
        """Takes a permit that this pod already has, or raises `Refused`. A miss asks for one, for a later try."""
        _threads.start()
        return permit_in(self._for_call(key, cost, None)[0].try_acquire())

    def wait_for_lease(self) -> None:
        """Waits up to 30 s for a valid lease, or raises `Refused`. Calling it is optional."""
        check(_waits.block_on(self._native.wait_for_lease))

    async def wait_for_lease_async(self) -> None:
        check(await _waits.wait_on(self._native.wait_for_lease))

    def __call__(self, function: _Function) -> _Function:
        """As a decorator, runs each call under a permit. A coroutine has 60 s, unless the bulkhead has a timeout."""
        inner = inspect.unwrap(function)
        if inspect.isasyncgenfunction(inner) or (
            inspect.isgeneratorfunction(inner) and not inspect.isgeneratorfunction(function)
        ):
            advice = "put `bulkhead.acquire()` around the code that uses it"
            raise TypeError(f"an async generator or a wrapped generator would run with no permit; {advice}")
        timed = self if self._timeout is not None else Bulkhead(self._native, _DECORATOR_TIMEOUT)

        async def run_coroutine(*args: Any, **kwargs: Any) -> Any:
            async with timed.acquire():
                return await function(*args, **kwargs)

        def run_generator(*args: Any, **kwargs: Any) -> Any:
            with self.acquire():
                return (yield from function(*args, **kwargs))

        def run(*args: Any, **kwargs: Any) -> Any:
            with self.acquire():
                result = function(*args, **kwargs)
            if inspect.isawaitable(result):
                if inspect.iscoroutine(result):
                    result.close()
                raise TypeError(
                    "the function returned an awaitable, which would run with no permit; make it `async def`"
                )
            return result

        wrapper: Callable[..., Any] = run
        if inspect.iscoroutinefunction(function):
            wrapper = run_coroutine
        elif inspect.isgeneratorfunction(function):
            wrapper = run_generator
        return cast(_Function, functools.wraps(function)(wrapper))

    def __repr__(self) -> str:
        return repr(self._native)

    def _for_call(self, key: str | None, cost: int | None, time_left: Time | None) -> tuple[_native.Bulkhead, float]:
        """With the deadline."""
        if key is None and cost is None and time_left is None:
            return self._native, inf
        if isinstance(time_left, timedelta):
            time_left = time_left.total_seconds()
        # A deadline that has passed is a refusal, and not a mistake.
        left = None if time_left is None else max(time_left, 0)
        native = self._native.with_settings(as_text({"key": key, "cost": cost, "time_left": left}))
        return native, inf if left is None else monotonic() + left
