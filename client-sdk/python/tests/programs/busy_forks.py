"""Forks inside a block, while other threads are in the SDK. Each child calls the vendor and exits normally."""

import asyncio
import os
import signal
import sys
import threading

import app
import fleetcap

client = fleetcap.Client()
bulkhead = client.bulkhead("vendor", max_wait=60)


async def call_async():
    async with bulkhead.acquire(key="async"):
        await asyncio.sleep(0.001)


def repeat(use):
    while not done.wait(0.0001):
        use()


uses = [app.call, client.metrics, lambda: bulkhead.with_options(key="other"), lambda: asyncio.run(call_async())]
for use in uses:
    use()
done = threading.Event()
threads = [threading.Thread(target=repeat, args=[use]) for use in uses]
for thread in threads:
    thread.start()
try:
    for _ in range(15):
        with bulkhead.acquire() as permit:
            child = os.fork()
            assert permit.is_lost() == (child == 0)
        if child == 0:
            signal.alarm(50)
            for use in uses:
                use()
            threads = []
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0
finally:
    if threads:
        done.set()
    for thread in threads:
        thread.join()
