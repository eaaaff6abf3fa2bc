"""Fleet-wide concurrency limits, with a hot path that stays local.

    client = fleetcap.Client("127.0.0.1:7400")
    fraud = client.bulkhead("fraud-vendor", max_wait=2)
    with fraud.acquire():  # or `async with`; raises fleetcap.Refused
        ...

Times are seconds, or a `timedelta`.
"""

from . import _exit
from ._acquisition import Acquisition
from ._bulkhead import Bulkhead
from ._client import Client
from ._errors import Aborted, Refused
from ._native import Permit

__all__ = ["Aborted", "Acquisition", "Bulkhead", "Client", "Permit", "Refused"]

_exit.register()
