"""A client's metrics, for `prometheus_client`."""

from collections.abc import Iterable

from prometheus_client import Metric, registry
from prometheus_client.parser import text_string_to_metric_families

from ._client import Client

__all__ = ["Collector"]


class Collector(registry.Collector):
    """Register it with `prometheus_client.REGISTRY.register(Collector(client))`. It reads this process's calls."""

    def __init__(self, client: Client) -> None:
        self._client = client

    def collect(self) -> Iterable[Metric]:
        return text_string_to_metric_families(self._client.metrics())

    def describe(self) -> Iterable[Metric]:
        """Without this, registering would start an agent in a process that only forks."""
        return []
