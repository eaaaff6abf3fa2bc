"""The tests need the package installed, and FLEETCAP_PROGRAM set to a fleetcap binary."""

import os
import subprocess
import threading

import pytest
from fleetcap.testing import FakeLimit
from rig import Node, Vendor, free_address, running


@pytest.fixture
def node(tmp_path):
    address = free_address()
    flags = ["--listen", address, "--http-listen", address.split(":")[0] + ":0", "--data-dir", tmp_path / "data"]
    with running(os.environ["FLEETCAP_PROGRAM"], "serve", *flags, stderr=subprocess.DEVNULL):
        yield Node(address)


@pytest.fixture
def vendor():
    with Vendor() as vendor:
        threading.Thread(target=vendor.serve_forever, args=[0.01], daemon=True).start()
        yield vendor
        vendor.open.set()
        vendor.shutdown()


@pytest.fixture
def limit():
    return FakeLimit("vendor", 1)
