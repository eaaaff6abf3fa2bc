"""A local acquire and release beside the standard semaphores, and the memory of waiting tasks.

It needs a node at FLEETCAP_SERVER, with a limit called vendor whose cap is 100.
"""

import asyncio
import os
import statistics
import threading
import time
from pathlib import Path

import fleetcap

ROUNDS, PAIRS, WAITERS = 50_000, 21, 10_000

bulkhead = fleetcap.Client().bulkhead("vendor", queue_limit=WAITERS, max_wait=60)
semaphore, async_semaphore = threading.Semaphore(100), asyncio.Semaphore(100)


async def blocking():
    for _ in range(ROUNDS):
        with bulkhead.acquire():
            pass


async def blocking_peer():
    for _ in range(ROUNDS):
        with semaphore:
            pass


async def asynchronous():
    for _ in range(ROUNDS):
        async with bulkhead.acquire():
            pass


async def asynchronous_peer():
    for _ in range(ROUNDS):
        async with async_semaphore:
            pass


async def nanoseconds_each(rounds):
    began = time.perf_counter_ns()
    await rounds()
    return (time.perf_counter_ns() - began) / ROUNDS


def usage():
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE"), len(os.listdir("/proc/self/task"))


async def wait():
    async with bulkhead.acquire():
        pass


async def main():
    for ours, peer in [(blocking, blocking_peer), (asynchronous, asynchronous_peer)]:
        pairs = [(await nanoseconds_each(ours), await nanoseconds_each(peer)) for _ in range(PAIRS)]
        ratio, time, peers_time = statistics.median_low((it / peers, it, peers) for it, peers in pairs)
        print(f"{ours.__name__}: {time:.0f} ns against {peers_time:.0f} ns, a ratio of {ratio:.2f}")

    held, before = [await bulkhead.acquire() for _ in range(100)], usage()
    waiting = asyncio.gather(*(wait() for _ in range(WAITERS)))
    await asyncio.sleep(0.5)
    after = usage()
    print(f"{WAITERS} waiting tasks: {(after[0] - before[0]) / 1e6:.1f} MB and {after[1] - before[1]} threads more")
    for permit in held:
        permit.release()
    await waiting


asyncio.run(main())
