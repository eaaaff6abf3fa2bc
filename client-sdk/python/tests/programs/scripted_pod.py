"""A pod that makes the calls which a test asks for, as tests/src/real/scripted.rs describes."""

import asyncio
import json
import sys
import threading

import fleetcap

options = json.loads(sys.argv[1])
client = fleetcap.Client(
    options["servers"],
    name=options["name"],
    token_file=options.get("token_file"),
    tls_ca=options.get("tls_ca"),
    tls_server_name=options.get("tls_server_name"),
    outage_caps={"vendor": options["outage_cap"]} if "outage_cap" in options else None,
)


async def call_vendor(order):
    reader, writer = await asyncio.open_connection(*options["vendor"].split(":"))
    try:
        writer.write(f"{order['ms']}*{order.get('cost', 1)} {options['name']} {order.get('key', '')}\n".encode())
        await reader.readexactly(1)
    finally:
        writer.close()


async def call(order):
    bulkhead = client.bulkhead(
        order.get("limit", "vendor"),
        class_name=order.get("class"),
        queue_limit=order.get("queue_limit"),
        max_wait=order.get("max_wait"),
    )
    if order.get("leak"):
        await bulkhead.acquire()
        return {"ended": "ok"}
    try:
        async with bulkhead.acquire(key=order.get("key"), cost=order.get("cost")) as permit:
            await call_vendor(order)
            if "pushed_back" in order:
                permit.record("pushed_back", order["pushed_back"])
    except fleetcap.Refused as refused:
        return {"ended": refused.reason, "limit": refused.limit, "cap": refused.cap, "retry_after": refused.retry_after}
    except fleetcap.Aborted as aborted:
        return {"ended": aborted.reason}
    if "settle" in order:
        permit.settle(order["settle"])
    return {"ended": "ok"}


async def obey(order):
    try:
        answer = {"metrics": client.metrics()} if order.get("metrics") else await call(order)
        while order.get("repeat"):
            await asyncio.sleep(0 if answer["ended"] == "ok" else 0.05)
            answer = await call(order)
    except asyncio.CancelledError:
        answer = {"ended": "cancelled"}
    print(json.dumps({**answer, "id": order["id"]}), flush=True)


# On a daemon thread, so that the exit finds its calls still running.
loop, calls = asyncio.new_event_loop(), {}
threading.Thread(target=loop.run_forever, daemon=True).start()
for order in map(json.loads, sys.stdin.buffer):
    if order.get("cancel"):
        calls[order["id"]].cancel()
    else:
        calls[order["id"]] = asyncio.run_coroutine_threadsafe(obey(order), loop)
