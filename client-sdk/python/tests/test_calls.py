"""Blocks, decorators and settings, on a limit that needs no cluster."""

import asyncio
import contextlib
import enum
import gc
import logging
import pickle
import threading
import time
from datetime import timedelta

import fleetcap
import prometheus_client
import pytest
from fleetcap.prometheus import Collector
from fleetcap.testing import FakeLimit
from rig import TIMEOUT, eventually, eventually_async, metric


def test_a_block_holds_one_permit_and_a_refusal_says_why(limit):
    with limit.bulkhead.acquire() as permit:
        with pytest.raises(fleetcap.Refused, match='limit "vendor" refused the call') as raised:
            limit.bulkhead.acquire_blocking()
        refused = pickle.loads(pickle.dumps(raised.value))
        assert (refused.reason, refused.limit, refused.cap, refused.retry_after) == ("full", "vendor", "pod", None)
        permit.release()
        other = limit.bulkhead.try_acquire()
    permit.release()
    assert limit.in_flight() == 1
    other.release()
    assert (limit.in_flight(), metric(limit.client, "calls_total", outcome="completed")) == (0, 2)


def test_a_block_that_raises_keeps_its_permit_for_the_linger():
    client = fleetcap.Client.local({"vendor": 1}, cancel_linger=timedelta(hours=1))
    with pytest.raises(KeyError), client.bulkhead("vendor").acquire():
        raise KeyError
    assert (metric(client, "in_flight"), metric(client, "outcomes_total", outcome="failed")) == (1, 1)


def test_a_waiting_thread_lets_others_run_and_is_woken_by_a_release(limit):
    held, waiting = limit.bulkhead.try_acquire(), limit.bulkhead.with_options(max_wait=TIMEOUT)
    threads = [threading.Thread(target=lambda: waiting.acquire_blocking().release()) for _ in range(20)]
    for thread in threads:
        thread.start()
    eventually(lambda: metric(limit.client, "queued") == 20)
    held.release()
    eventually(lambda: not any(thread.is_alive() for thread in threads))
    assert metric(limit.client, "admitted_total") == 21


def test_ten_thousand_tasks_wait_with_no_thread_for_each_and_are_served_in_order(limit):
    waiting, served = limit.bulkhead.with_options(queue_limit=10_000, max_wait=TIMEOUT), []

    async def call(number):
        async with waiting.acquire():
            served.append(number)

    async def main():
        threads = threading.active_count()
        with waiting.acquire():
            tasks = [asyncio.create_task(call(number)) for number in range(10_000)]
            await asyncio.sleep(0)
            assert metric(limit.client, "queued") == 10_000
            assert threading.active_count() <= threads
        await asyncio.gather(*tasks)

    asyncio.run(main())
    assert served == list(range(10_000))


def test_a_waiter_that_is_cancelled_as_its_permit_comes_passes_it_on(limit):
    waiting = limit.bulkhead.with_options(max_wait=TIMEOUT)

    async def main():
        held = await waiting.acquire()
        first, second = (asyncio.ensure_future(waiting.acquire()) for _ in range(2))
        await eventually_async(lambda: metric(limit.client, "queued") == 2)
        held.release()
        first.cancel()
        with await second:
            assert first.cancelled() and limit.in_flight() == 1

    asyncio.run(main())
    assert limit.in_flight() == 0


@pytest.mark.parametrize("is_woken_first", [False, True])
def test_a_waiter_whose_loop_is_closed_passes_its_permit_on(limit, is_woken_first):
    held, loop = limit.bulkhead.try_acquire(), asyncio.new_event_loop()
    loop.set_exception_handler(lambda *_: None)
    waiter = asyncio.ensure_future(limit.bulkhead.with_options(max_wait=TIMEOUT).acquire(), loop=loop)
    loop.run_until_complete(asyncio.sleep(0.01))
    assert metric(limit.client, "queued") == 1
    if is_woken_first:
        held.release()
        time.sleep(0.1)
    loop.close()
    held.release()
    limit.bulkhead.with_options(max_wait=TIMEOUT).acquire_blocking().release()
    assert not waiter.done()


def test_a_task_that_has_survived_a_cancellation_still_gets_aborted(limit):
    async def main():
        asyncio.current_task().cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(TIMEOUT)
        async with limit.bulkhead.with_options(timeout=0).acquire():
            await asyncio.sleep(TIMEOUT)

    with pytest.raises(fleetcap.Aborted):
        asyncio.run(main())


def test_a_forgotten_permit_and_an_abandoned_task_give_theirs_back(limit, caplog):
    async def stuck():
        async with limit.bulkhead.acquire():
            await asyncio.Future()

    async def main():
        asyncio.get_running_loop().set_exception_handler(lambda *_: None)
        asyncio.create_task(stuck())
        await asyncio.sleep(0)
        assert limit.in_flight() == 1
        gc.collect()
        await eventually_async(lambda: limit.in_flight() == 0)

    asyncio.run(main())
    limit.bulkhead.try_acquire()
    eventually(lambda: limit.in_flight() == 0 and "collected unreleased" in caplog.text)
    assert (metric(limit.client, "calls_total", outcome="cancelled"), metric(limit.client, "permits")) == (2, 1)


@pytest.mark.parametrize(
    ("reason", "options", "time_left"),
    [("lease_lost", {}, None), ("timed_out", {"timeout": 0.01}, None), ("timed_out", {}, timedelta(seconds=0.5))],
)
def test_an_async_block_is_cancelled_and_its_task_goes_on(limit, reason, options, time_left):
    async def main():
        with pytest.raises(fleetcap.Aborted, match=reason) as raised:
            async with limit.bulkhead.with_options(**options).acquire(time_left=time_left):
                if reason == "lease_lost":
                    limit.lose_lease()
                await asyncio.sleep(TIMEOUT)
        await asyncio.sleep(0.01)
        return pickle.loads(pickle.dumps(raised.value)).reason

    assert asyncio.run(main()) == reason
    assert metric(limit.client, "calls_total", outcome=reason) == 1


def test_a_loss_cancels_its_own_limits_calls_in_every_thread_and_no_others(limit):
    limit.set_max_concurrent(2)
    other, ended = FakeLimit("other", 1), []

    async def call(bulkhead):
        try:
            async with bulkhead.acquire():
                while len(ended) < 2:
                    await asyncio.sleep(0.01)
            ended.append("ok")
        except fleetcap.Aborted as aborted:
            ended.append(aborted.reason)

    for each in [limit, other, limit]:
        threading.Thread(target=asyncio.run, args=[call(each.bulkhead)], daemon=True).start()
    eventually(lambda: (limit.in_flight(), other.in_flight()) == (2, 1))
    limit.lose_lease()
    eventually(lambda: ended == ["lease_lost", "lease_lost", "ok"])


def test_a_loss_that_is_noticed_after_its_block_cancels_nothing(limit):
    async def main():
        async with limit.bulkhead.acquire() as permit:
            limit.lose_lease()
            assert permit.is_lost()
        await asyncio.sleep(0.1)
        return "went on"

    assert asyncio.run(main()) == "went on"


def test_the_callers_own_cancellation_stays_one(limit):
    async def main():
        async with limit.bulkhead.with_options(timeout=TIMEOUT).acquire():
            asyncio.current_task().cancel()
            await asyncio.sleep(TIMEOUT)

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(main())


def test_a_decorator_holds_the_permit_while_the_work_really_runs(limit):
    @limit.bulkhead
    def plain(add):
        return limit.in_flight() + add

    @limit.bulkhead
    def generator():
        yield limit.in_flight()

    @limit.bulkhead
    async def coroutine():
        await asyncio.sleep(0)
        return limit.in_flight()

    async def async_generator():
        yield

    assert (plain(add=10), list(generator()), asyncio.run(coroutine()), limit.in_flight()) == (11, [1], 1, 0)
    assert plain.__name__ == "plain"
    for function in [async_generator, contextlib.contextmanager(generator)]:
        with pytest.raises(TypeError, match="would run with no permit"):
            limit.bulkhead(function)
    with pytest.raises(TypeError, match="would run with no permit"):
        limit.bulkhead(lambda: asyncio.sleep(0))()


def test_an_acquire_that_is_never_entered_warns_and_none_is_entered_twice(limit):
    with pytest.warns(RuntimeWarning, match="took no permit"):
        limit.bulkhead.acquire()
    acquisition = limit.bulkhead.acquire()
    with acquisition, pytest.raises(RuntimeError, match="has been used"), acquisition:
        pass
    assert limit.in_flight() == 0


@pytest.mark.parametrize("time_left", [-1, 0, timedelta(seconds=-5), 5])
def test_a_call_with_too_little_time_left_is_refused(limit, time_left):
    with pytest.raises(fleetcap.Refused, match="deadline"):
        limit.bulkhead.with_options(min_time_left=10).acquire_blocking(time_left=time_left)


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda _: fleetcap.Client("nowhere"), "use HOST:PORT"),
        (lambda _: fleetcap.Client("127.0.0.1:1", tls_cert="pod.pem"), "give both it and tls_key"),
        (lambda _: fleetcap.Client.local({"vendor": -1}), "local_cap.vendor.*whole number"),
        (lambda _: FakeLimit("Not A Name", 1), "local_cap"),
        (lambda it: it.refuse_with("busy"), "use one of full"),
        (lambda it: it.bulkhead.with_options(max_wait=-1), "max_wait.*seconds"),
        (lambda it: it.bulkhead.with_options(max_wait="2s"), "max_wait.*seconds"),
        (lambda it: it.bulkhead.with_options(timeout=float("nan")), "timeout.*seconds"),
        (lambda it: it.bulkhead.acquire(cost=1.5), "cost.*whole number"),
        (lambda it: it.bulkhead.try_acquire().settle(-1), "whole number"),
        (lambda it: it.bulkhead.try_acquire().record("fine"), "use one of ok"),
    ],
)
def test_a_mistake_is_named(limit, mistake, cause):
    with pytest.raises(ValueError, match=cause):
        mistake(limit)


def test_names_may_be_members_of_an_enum(node):
    tier = enum.Enum("Tier", {"BATCH": "batch"}, type=str)
    node.set("vendor --max-concurrent 1 --classes batch")
    client = fleetcap.Client([node.address])
    with client.bulkhead("vendor", class_name=tier.BATCH, max_wait=TIMEOUT).acquire():
        assert metric(client, "in_flight", **{"class": "batch"}) == 1


def test_a_shutdown_refuses_new_calls_and_waits_for_running_ones(limit):
    async def main():
        with limit.bulkhead.acquire():
            shutdown = asyncio.create_task(limit.client.shutdown_async())
            await asyncio.sleep(0.05)
            with pytest.raises(fleetcap.Refused, match="shutting_down"):
                await limit.bulkhead.acquire()
            assert not shutdown.done() and not limit.client.is_ready()
        await shutdown

    asyncio.run(main())
    limit.client.shutdown()


def test_logs_go_through_logging_and_keep_users_text_on_one_line(limit, caplog):
    limit.client.bulkhead("two\nlines \x1b[31m %s")
    eventually(lambda: any("not a limit's name" in text for text in caplog.messages))
    name, level, text = next(record for record in caplog.record_tuples if "not a limit's name" in record[2])
    assert (name, level, text.isprintable()) == ("fleetcap", logging.ERROR, True)


def test_the_collector_gives_prometheus_client_every_kind_of_metric(limit):
    registry = prometheus_client.CollectorRegistry()
    registry.register(Collector(limit.client))
    with limit.bulkhead.acquire():
        for name in ["fleetcap_in_flight", "fleetcap_admitted_total"]:
            assert registry.get_sample_value(name, {"limit": "vendor"}) == 1
    assert b'fleetcap_wait_seconds_bucket{le="+Inf",limit="vendor"}' in prometheus_client.generate_latest(registry)
