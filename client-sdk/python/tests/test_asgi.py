"""The middleware, in a Starlette app under uvicorn."""

import asyncio
import socket
import threading

import httpx
import pytest
import uvicorn
from fleetcap.asgi import Middleware
from rig import TIMEOUT, eventually, metric
from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.responses import PlainTextResponse, StreamingResponse
from starlette.routing import Route


@pytest.fixture
def web(limit):
    async def stream(_):
        async def chunks():
            yield "first"
            await asyncio.sleep(TIMEOUT)

        return StreamingResponse(chunks())

    async def lose(_):
        limit.lose_lease()
        await asyncio.sleep(TIMEOUT)

    async def busy(_):
        return PlainTextResponse("", 429, background=BackgroundTask(asyncio.sleep, TIMEOUT))

    async def nested(_):
        await limit.bulkhead.acquire()

    async def healthz(_):
        return PlainTextResponse("ok")

    app = Starlette(routes=[Route(f"/{route.__name__}", route) for route in [stream, lose, busy, nested, healthz]])
    app.add_middleware(Middleware, bulkhead=limit.bulkhead, exempt_paths=["/healthz"])
    server = uvicorn.Server(uvicorn.Config(app, root_path="/api", log_level="critical", timeout_graceful_shutdown=0))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        with httpx.Client(base_url=f"http://127.0.0.1:{listener.getsockname()[1]}", timeout=TIMEOUT) as client:
            yield client
        server.should_exit = True
        thread.join()


def test_a_stream_holds_the_permit_until_its_caller_leaves(web, limit):
    with web.stream("GET", "/stream"):
        refusal = web.get("/stream")
        assert (refusal.status_code, refusal.json()["reason"], refusal.headers["Retry-After"]) == (429, "full", "1")
        assert web.get("/healthz").text == "ok"
    eventually(lambda: limit.in_flight() == 0)


def test_background_work_holds_no_permit_and_the_status_is_the_outcome(web, limit):
    assert "Fleetcap-Rejected" not in web.get("/busy").headers
    eventually(lambda: metric(limit.client, "calls_total", outcome="completed") == 1)
    assert (limit.in_flight(), metric(limit.client, "outcomes_total", outcome="pushed_back")) == (0, 1)


def test_a_refusal_inside_the_app_is_the_apps_own_error(web):
    assert web.get("/nested").status_code == 500


def test_a_lost_lease_is_answered_before_the_head_and_cuts_a_body_short(web, limit):
    answer = web.get("/lose")
    assert (answer.status_code, answer.headers["Fleetcap-Aborted"]) == (503, "lease_lost")
    limit.recover()
    eventually(lambda: limit.in_flight() == 0)
    with web.stream("GET", "/stream") as response, pytest.raises(httpx.RemoteProtocolError):
        limit.lose_lease()
        response.read()
