"""A process's connection to the control plane."""

from collections.abc import Mapping, Sequence

from . import _native, _threads, _waits
from ._bulkhead import Bulkhead
from ._settings import Path, Time, as_text


class Client:
    """A process's connection to the control plane. Make one, and share it.

    It returns at once, and connects in the background. A forked child can use it, and gets a lease of its own. A normal
    exit hands its permits back.
    """

    __module__ = "fleetcap"

    def __init__(
        self,
        servers: str | Sequence[str] | None = None,
        *,
        name: str | None = None,
        token: str | None = None,
        token_file: Path | None = None,
        tls_ca: Path | None = None,
        tls_cert: Path | None = None,
        tls_key: Path | None = None,
        tls_server_name: str | None = None,
        cancel_linger: Time | None = None,
        long_hold: Time | None = None,
        local_caps: Mapping[str, int] | None = None,
        outage_caps: Mapping[str, int] | None = None,
    ) -> None:
        """`servers` and the credentials default to the `FLEETCAP_` variables. A bad setting raises `ValueError`.

        `local_caps` and `outage_caps` are by limit. An outage cap lets the pod run so many calls with no valid lease,
        and the vendor can then see more than the cap.
        """
        settings = {
            "servers": servers if servers is None or isinstance(servers, str) else ",".join(servers),
            "name": name,
            "token": token,
            "token_file": token_file,
            "tls_ca": tls_ca,
            "tls_cert": tls_cert,
            "tls_key": tls_key,
            "tls_server_name": tls_server_name,
            "cancel_linger": cancel_linger,
            "long_hold": long_hold,
            **_by_limit("local_cap", local_caps),
            **_by_limit("outage_cap", outage_caps),
        }
        self._native = _native.Client(as_text(settings))
        _threads.start()

    @staticmethod
    def local(caps: Mapping[str, int], *, cancel_linger: Time | None = None) -> "Client":
        """A client with no control plane. Its only limits are these caps, for this process alone."""
        settings = {"local": "true", "cancel_linger": cancel_linger, **_by_limit("local_cap", caps)}
        return Client._around(_native.Client(as_text(settings)))

    def bulkhead(
        self,
        limit: str,
        *,
        class_name: str | None = None,
        key: str | None = None,
        cost: int | None = None,
        queue_limit: int | None = None,
        max_wait: Time | None = None,
        borrow_wait: Time | None = None,
        timeout: Time | None = None,
        min_time_left: Time | None = None,
    ) -> Bulkhead:
        """A handle on a limit. All of a client's handles on one limit share its permits.

        By default a call is refused if the limit is full. Either of `queue_limit` and `max_wait` lets it wait, and the
        other is then 100 calls or 1 s.
        """
        return Bulkhead(self._native.bulkhead(limit)).with_options(
            class_name=class_name,
            key=key,
            cost=cost,
            queue_limit=queue_limit,
            max_wait=max_wait,
            borrow_wait=borrow_wait,
            timeout=timeout,
            min_time_left=min_time_left,
        )

    def is_started(self) -> bool:
        """Whether no call waits for a first lease any more. It stays true in an outage, so it suits a readiness probe."""
        return self._native.is_started()

    def is_ready(self) -> bool:
        """Whether every limit in use admits calls now. In a readiness probe, an outage would fail every pod at once."""
        return self._native.is_ready()

    def metrics(self) -> str:
        """In Prometheus's text format."""
        return self._native.metrics()

    def shutdown(self) -> None:
        """Stops admitting calls, waits for every permit to be released, and hands them back."""
        _waits.block_on(self._native.shutdown)

    async def shutdown_async(self) -> None:
        """Cancelling it only stops the waiting."""
        await _waits.wait_on(self._native.shutdown)

    @staticmethod
    def _around(native: _native.Client) -> "Client":
        client = Client.__new__(Client)
        client._native = native
        _threads.start()
        return client


def _by_limit(setting: str, caps: Mapping[str, int] | None) -> dict[str, object]:
    return {f"{setting}.{limit}": cap for limit, cap in (caps or {}).items()}
