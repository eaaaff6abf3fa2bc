"""Forks, exits and signals, in real processes against a real node."""

import concurrent.futures
import signal
import socket
import subprocess
import sys
import urllib.request

import pytest
from rig import PROGRAMS, TIMEOUT, eventually, running


@pytest.fixture
def node(node, vendor):
    node.set("vendor --max-concurrent 2")
    node.environment["VENDOR"] = vendor.url
    return node


def test_gunicorns_preloaded_workers_each_get_a_lease_and_close_it(node, vendor):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, file = f"http://127.0.0.1:{listener.getsockname()[1]}", listener.fileno()
        flags = f"--preload --workers 4 --bind fd://{file} --log-level warning --no-control-socket app:app".split()
        with running(
            sys.executable, "-m", "gunicorn", *flags, cwd=PROGRAMS, env=node.environment, pass_fds=[file]
        ) as it:
            with concurrent.futures.ThreadPoolExecutor(8) as callers:
                workers = set(callers.map(lambda _: urllib.request.urlopen(url, timeout=TIMEOUT).read(), range(60)))
            assert len(workers) > 2 and len(node.leases()) == len(workers) + 1
            it.terminate()
            assert it.wait(TIMEOUT) == 0
    assert (vendor.peak, vendor.calls, node.leases()) == (2, 60, [])


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_children_of_multiprocessing_keep_to_the_cap_and_close_their_leases(node, vendor, method):
    node.run("children.py", method)
    assert vendor.peak <= 2 and vendor.calls == 23
    eventually(lambda: node.leases() == [])


def test_a_fork_while_other_threads_are_inside_the_sdk(node, vendor):
    node.run("busy_forks.py")
    assert vendor.peak <= 2 and vendor.calls > 15 and node.leases() == []


def test_a_fork_in_the_instant_after_the_first_client_is_made(node):
    # The client's thread is then setting up whatever the libraries share in a process.
    program = """
import fleetcap, os, signal, sys, time
bulkhead = fleetcap.Client().bulkhead("vendor", max_wait=60)
children = []
while len(children) < 8:
    if (child := os.fork()) == 0:
        signal.alarm(50)
        bulkhead.acquire_blocking().release()
        sys.exit()
    children.append(child)
    time.sleep(float(sys.argv[1]))
assert [os.waitpid(child, 0)[1] for child in children] == [0] * 8
"""
    for microseconds in range(0, 1_000, 100):
        node.run("-c", program, f"{microseconds}e-6")
    eventually(lambda: node.leases() == [])


START = """
import fleetcap, threading, time
client = fleetcap.Client()
bulkhead = client.bulkhead("vendor", max_wait=600)
"""


def test_an_exit_waits_for_a_daemon_threads_short_call(node):
    call = "timer = threading.Timer(0.3, bulkhead.acquire_blocking().release); timer.daemon = True; timer.start()"
    node.run("-c", START + call)
    assert node.leases() == []


def test_a_permit_that_is_still_held_is_left_to_expire_even_once_it_is_collected(node):
    # The handler runs after the package's own.
    late = "import atexit; atexit.register(lambda: (held.clear(), time.sleep(0.5), client.shutdown()))"
    node.run(
        "-c", late + START + "held = [bulkhead.acquire_blocking(), bulkhead.acquire_blocking()]; held.pop().release()"
    )
    assert [lease["permits"] for lease in node.leases()] == [1]


def test_daemon_threads_that_wait_and_call_during_an_exit_do_not_abort_it(node):
    hammer = """
def call():
    while True:
        try:
            with bulkhead.acquire(key="a"):
                client.metrics()
        except fleetcap.Refused:
            pass
for _ in range(6):
    threading.Thread(target=call, daemon=True).start()
time.sleep(0.2)
"""
    for _ in range(5):
        node.run("-c", START + hammer)
    assert node.leases() == []


def test_ctrl_c_interrupts_a_blocked_acquire_and_gives_up_its_place(node):
    waiter = """
def announce():
    while 'fleetcap_queued{limit="vendor"} 1' not in client.metrics():
        time.sleep(0.01)
    print("waiting", flush=True)
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
bulkhead.wait_for_lease()
threading.Thread(target=announce).start()
try:
    bulkhead.acquire_blocking()
except KeyboardInterrupt:
    print('fleetcap_queued{limit="vendor"} 0' in client.metrics())
"""
    node.set("vendor --max-concurrent 0")
    with running(sys.executable, "-c", START + waiter, env=node.environment, stdout=subprocess.PIPE) as it:
        assert it.stdout.readline() == "waiting\n"
        it.send_signal(signal.SIGINT)
        assert (it.communicate(timeout=TIMEOUT)[0], it.returncode) == ("True\n", 0)
