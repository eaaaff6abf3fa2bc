"""The transports and the adapter, under real clients and against a vendor that counts."""

import asyncio
import concurrent.futures
import copy
import gc
import importlib

import fleetcap
import fleetcap.requests
import httpx
import httpx2
import openai
import pytest
import requests
import urllib3
from rig import TIMEOUT, eventually, eventually_async, metric


class Httpx:
    def __init__(self, library):
        self.library, self.ours = library, importlib.import_module(f"fleetcap.{library.__name__}")
        self.ReadError, self.Timeout = library.ReadError, library.ReadTimeout

    def client(self, bulkhead, **options):
        return self.library.Client(transport=self.ours.Transport(bulkhead, **options), timeout=TIMEOUT)

    def async_client(self, bulkhead, **options):
        return self.library.AsyncClient(transport=self.ours.AsyncTransport(bulkhead, **options), timeout=TIMEOUT)

    def begin(self, client, url):
        return client.send(client.build_request("GET", url), stream=True)

    def chunks(self, response):
        return response.iter_bytes()


class Requests:
    ours, ReadError, Timeout = fleetcap.requests, requests.ConnectionError, requests.ReadTimeout

    def client(self, bulkhead, **options):
        session = requests.Session()
        session.mount("http://", fleetcap.requests.Adapter(bulkhead, **options))
        return session

    def begin(self, client, url):
        return client.get(url, stream=True)

    def chunks(self, response):
        return response.iter_content(None)


HTTPX = {"httpx": Httpx(httpx), "httpx2": Httpx(httpx2)}
each_httpx = pytest.mark.parametrize("library", HTTPX.values(), ids=HTTPX)
each_library = pytest.mark.parametrize("library", [*HTTPX.values(), Requests()], ids=[*HTTPX, "requests"])


@each_library
def test_threads_keep_to_the_cap(library, vendor):
    client = library.client(fleetcap.Client.local({"vendor": 3}).bulkhead("vendor", max_wait=TIMEOUT))
    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        assert set(threads.map(lambda _: client.get(f"{vendor.url}/ms/30").text, range(32))) == {"first last"}
    assert vendor.peak == 3


@each_library
def test_the_permit_is_held_until_the_body_ends_and_a_refusal_is_a_response(library, limit, vendor):
    client = library.client(limit.bulkhead)
    chunks = library.chunks(library.begin(client, f"{vendor.url}/stream"))
    assert next(chunks) == b"first "
    refusal = client.get(f"{vendor.url}/ms/0")
    assert (refusal.status_code, refusal.headers["Fleetcap-Rejected"], refusal.json()["limit"]) == (
        429,
        "full",
        "vendor",
    )
    assert refusal.elapsed is not None
    library.ours.settle(refusal, 1)
    vendor.open.set()
    assert b"".join(chunks) == b"last"
    assert (limit.in_flight(), vendor.calls, metric(limit.client, "outcomes_total", outcome="ok")) == (0, 1, 1)


@each_library
@pytest.mark.parametrize("is_closed", [True, False])
def test_a_response_that_is_never_read_ends_its_call_and_gives_one_permit_back(library, limit, vendor, is_closed):
    client = library.client(limit.bulkhead)
    response = library.begin(client, f"{vendor.url}/stream")
    assert (limit.in_flight(), vendor.in_flight) == (1, 1)
    if is_closed:
        response.close()
    else:
        del response
        gc.collect()
    eventually(lambda: (limit.in_flight(), vendor.in_flight) == (0, 0))
    assert metric(limit.client, "calls_total") == metric(limit.client, "calls_total", outcome="cancelled") == 1


@each_library
def test_a_lost_lease_ends_a_body_at_its_next_chunk(library, limit, vendor):
    client = library.client(limit.bulkhead)
    response = library.begin(client, f"{vendor.url}/stream")
    limit.lose_lease()
    with pytest.raises(library.ReadError, match="lease_lost"):
        next(library.chunks(response))
    eventually(lambda: (limit.in_flight(), vendor.in_flight) == (0, 0))


@each_library
def test_outcomes_are_read_from_responses_and_errors(library, vendor):
    ours = fleetcap.Client.local({"vendor": 9})
    client = library.client(ours.bulkhead("vendor"), pushback_statuses=[418])
    for status in [200, 404, 418, 503]:
        assert client.get(f"{vendor.url}/ms/0?status={status}").status_code == status
    with pytest.raises(library.Timeout):
        client.get(f"{vendor.url}/held", timeout=0.2)
    eventually(lambda: metric(ours, "in_flight") == 0)
    counts = [metric(ours, "outcomes_total", outcome=word) for word in ["ok", "pushed_back", "failed", "timed_out"]]
    assert counts == [2, 1, 1, 1]


@each_library
def test_a_request_chooses_its_cost_a_header_settles_it_and_retry_after_pauses(library, node, vendor):
    def select(request, bulkhead):
        return bulkhead.with_options(cost=int(request.headers["cost"]))

    node.set("vendor --max-rate 100/1h --counts cost --on-pushback pause")
    bulkhead = fleetcap.Client(node.address).bulkhead("vendor", max_wait=10)
    client = library.client(bulkhead, select=select, settle_header="Used")
    assert client.get(f"{vendor.url}/ms/0?used=10", headers={"cost": "100"}).status_code == 200
    library.ours.settle(client.get(f"{vendor.url}/ms/0", headers={"cost": "90"}), 10)
    assert client.get(f"{vendor.url}/ms/0?status=429&retry-after=200", headers={"cost": "80"}).text == "first last"
    refusal = client.get(f"{vendor.url}/ms/0", headers={"cost": "1"})
    assert refusal.headers["Fleetcap-Rejected"] == "paused" and int(refusal.headers["Retry-After"]) > 100


@pytest.mark.parametrize("how", ["iterator", "timeout", "whole"])
def test_requests_lingers_unless_a_chunked_body_was_read_whole(vendor, how):
    ours = fleetcap.Client.local({"vendor": 1}, cancel_linger=3600)
    session = copy.deepcopy(Requests().client(ours.bulkhead("vendor")))
    response = session.get(f"{vendor.url}/stream", stream=True, timeout=(TIMEOUT, 1 if how == "timeout" else TIMEOUT))
    if how == "iterator":
        next(response.iter_content(None))
    elif how == "timeout":
        with pytest.raises(urllib3.exceptions.ReadTimeoutError):
            response.raw.read()
    else:
        vendor.open.set()
        assert response.raw.read() == b"first last"
    assert (metric(ours, "calls_total"), metric(ours, "in_flight")) == (1, how != "whole")


@each_httpx
@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_response_that_is_collected_between_a_loops_last_turn_and_its_close_gives_its_permit_back(
    library, limit, vendor
):
    loop, responses = asyncio.new_event_loop(), []

    async def begin():
        responses.append(await library.begin(library.async_client(limit.bulkhead), f"{vendor.url}/stream"))

    loop.run_until_complete(begin())
    responses.clear()
    gc.collect()
    loop.close()
    eventually(lambda: limit.in_flight() == 0)


@each_httpx
@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_response_that_is_collected_as_asyncio_run_ends_gives_its_permit_back(library, limit, vendor):
    async def main():
        await library.begin(library.async_client(limit.bulkhead), f"{vendor.url}/stream")
        gc.collect()

    asyncio.run(main())
    eventually(lambda: limit.in_flight() == 0)


@each_httpx
def test_tasks_keep_to_the_cap_when_some_are_cancelled(library, vendor):
    async def main():
        ours = fleetcap.Client.local({"vendor": 3})
        async with library.async_client(ours.bulkhead("vendor", max_wait=TIMEOUT)) as client:
            held = [asyncio.create_task(client.get(f"{vendor.url}/{path}")) for path in ["held", "stream"] * 3]
            calls = asyncio.gather(*(client.get(f"{vendor.url}/ms/10") for _ in range(20)))
            await eventually_async(lambda: vendor.in_flight == 3)
            for task in held:
                task.cancel()
            assert {response.text for response in await calls} == {"first last"}
        eventually(lambda: metric(ours, "in_flight") == 0)

    asyncio.run(main())
    assert vendor.peak == 3


@each_httpx
@pytest.mark.parametrize("stage", ["head", "reading", "idle", "forgotten"])
def test_an_async_call_is_hung_up_at_any_stage(library, limit, vendor, stage):
    async def main():
        client = library.async_client(limit.bulkhead)
        if stage in ("head", "reading"):
            call = asyncio.create_task(client.get(f"{vendor.url}/{'held' if stage == 'head' else 'stream'}"))
            await eventually_async(lambda: vendor.in_flight == 1)
            await asyncio.sleep(0.3)
        else:
            response = await library.begin(client, f"{vendor.url}/stream")
        if stage == "forgotten":
            del response
            gc.collect()
        else:
            limit.lose_lease()
        await eventually_async(lambda: (limit.in_flight(), vendor.in_flight) == (0, 0))
        if stage == "head":
            assert (await call).headers["Fleetcap-Aborted"] == "lease_lost"
        elif stage != "forgotten":
            with pytest.raises(library.ReadError, match="lease_lost"):
                await (call if stage == "reading" else response.aread())

    asyncio.run(main())
    assert metric(limit.client, "calls_total") == 1


QUESTION = {"model": "any", "messages": [{"role": "user", "content": "Hi"}]}
STREAMED = {**QUESTION, "stream": True, "stream_options": {"include_usage": True}}


@pytest.fixture
def llm(node):
    """Each call is estimated at 800 of 1,050 tokens, so it fits only if those before it were settled at their 100."""
    node.set("tokens --max-rate 1050/1h --counts cost")
    node.set("llm --max-concurrent 1 --also tokens")
    bulkhead = fleetcap.Client(node.address).bulkhead("llm", cost=800, max_wait=1.5)
    bulkhead.wait_for_lease()
    return bulkhead


@each_httpx
def test_openai_streams_under_a_permit_and_settles_afterwards(library, llm, vendor):
    ai = openai.OpenAI(base_url=f"{vendor.url}/v1", api_key="none", http_client=library.client(llm), max_retries=0)
    answer = ai.chat.completions.with_raw_response.create(**QUESTION)
    library.ours.settle(answer.http_response, answer.parse().usage.total_tokens)
    for _ in range(2):
        vendor.open.clear()
        stream = ai.chat.completions.create(**STREAMED)
        assert next(stream).choices[0].delta.content == "Hello"
        with pytest.raises(fleetcap.Refused) as raised:
            llm.acquire_blocking(cost=1, time_left=0.3)
        assert raised.value.limit == "llm"
        vendor.open.set()
        library.ours.settle(stream.response, list(stream)[-1].usage.total_tokens)
    with pytest.raises(openai.RateLimitError) as raised:
        ai.chat.completions.create(**QUESTION)
    assert (raised.value.body["limit"], vendor.calls, vendor.peak) == ("tokens", 3, 1)


@each_httpx
def test_async_openai_streams_under_a_permit_and_settles_afterwards(library, llm, vendor):
    async def ask(ai):
        stream = await ai.chat.completions.create(**STREAMED)
        library.ours.settle(stream.response, [chunk async for chunk in stream][-1].usage.total_tokens)

    async def main():
        client = library.async_client(llm)
        async with openai.AsyncOpenAI(
            base_url=f"{vendor.url}/v1", api_key="none", http_client=client, max_retries=0
        ) as ai:
            for _ in range(3):
                await ask(ai)
            with pytest.raises(openai.RateLimitError):
                await ask(ai)

    vendor.open.set()
    asyncio.run(main())
    assert vendor.calls == 3
