"""A real node, a vendor that counts for itself, and ways to wait for them."""

import asyncio
import contextlib
import json
import os
import select
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

TIMEOUT = 60
"""Far longer than anything should take."""
PROGRAMS = Path(__file__).parent / "programs"


def eventually(condition):
    began = time.monotonic()
    while not condition():
        assert time.monotonic() - began < TIMEOUT, "it never happened"
        time.sleep(0.005)


async def eventually_async(condition):
    await asyncio.to_thread(eventually, condition)


def metric(client, name, **labels):
    """The sum of the series that have those labels."""
    lines = [line for line in client.metrics().splitlines() if line.startswith(f"fleetcap_{name}{{")]
    return sum(float(line.split()[-1]) for line in lines if all(f'{k}="{v}"' in line for k, v in labels.items()))


def free_address():
    """On an address of this process's own, so that no other test's connection can take the port meanwhile."""
    with socket.create_server((f"127.200.{os.getpid() // 250 % 250}.{os.getpid() % 250 + 1}", 0)) as listener:
        return "{}:{}".format(*listener.getsockname())


@contextlib.contextmanager
def running(*arguments, **options):
    with subprocess.Popen(arguments, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


class Node:
    def __init__(self, address):
        self.address = address
        self.environment = {**os.environ, "FLEETCAP_SERVER": address}

    def say(self, line):
        arguments = [os.environ["FLEETCAP_PROGRAM"], *line.split()]
        return subprocess.run(arguments, env=self.environment, capture_output=True, text=True, check=False)

    def set(self, line):
        """A lease then outlasts any test, so one that is gone was closed."""
        eventually(lambda: self.say(f"limit set {line} --lease-ttl 5m").returncode == 0)

    def leases(self, limit="vendor"):
        listed = self.say(f"lease list {limit} --output json")
        listed.check_returncode()
        return json.loads(listed.stdout).get("leases", [])

    def run(self, *arguments):
        """Runs Python, which must exit cleanly and say nothing on standard error."""
        arguments = [sys.executable, "-W", "ignore:This process:DeprecationWarning", *arguments]
        done = subprocess.run(
            arguments, env=self.environment, cwd=PROGRAMS, capture_output=True, text=True, timeout=TIMEOUT, check=False
        )
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout


class Vendor(ThreadingHTTPServer):
    """A call lasts until its answer is sent, or its caller hangs up.

    /ms/N answers after so long, with the status and headers in its query. /held answers, and /stream ends its body, once
    `open` is set. /v1/chat/completions is an LLM that uses 100 tokens.
    """

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.lock, self.open = threading.Lock(), threading.Event()
        self.in_flight = self.peak = self.calls = 0

    def count(self, change):
        with self.lock:
            self.in_flight += change
            self.calls += max(change, 0)
            self.peak = max(self.peak, self.in_flight)

    def handle_error(self, request, client_address):
        if not isinstance(sys.exc_info()[1], ConnectionError):
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        url = urlsplit(self.path)
        headers, first, last = dict(parse_qsl(url.query)), b"first ", b"last"
        if url.path.startswith("/v1/"):
            headers["content-type"], first, last = self.completion()
        self.server.count(1)
        try:
            if url.path.startswith("/ms/"):
                time.sleep(int(url.path[4:]) / 1000)
            if url.path == "/held":
                self.wait_until_open()
            self.send_response(int(headers.pop("status", 200)))
            for name, value in {**headers, "transfer-encoding": "chunked"}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"%x\r\n%b\r\n" % (len(first), first))
            if url.path == "/stream" or headers.get("content-type") == "text/event-stream":
                self.wait_until_open()
        finally:
            self.server.count(-1)
        self.wfile.write(b"%x\r\n%b\r\n0\r\n\r\n" % (len(last), last))

    do_POST = do_GET

    def completion(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        common = {"id": "1", "created": 0, "model": request["model"]}
        usage = {"prompt_tokens": 40, "completion_tokens": 60, "total_tokens": 100}
        message = {"role": "assistant", "content": "Hello"}
        if not request.get("stream"):
            return "application/json", b" ", _json(**common, choices=[{"index": 0, "message": message}], usage=usage)
        first = _json(**common, choices=[{"index": 0, "delta": message}])
        last = _json(**common, choices=[], usage=usage)
        return "text/event-stream", b"data: %b\n\n" % first, b"data: %b\n\ndata: [DONE]\n\n" % last

    def wait_until_open(self):
        while not self.server.open.is_set():
            if select.select([self.connection], [], [], 0.002)[0]:
                raise ConnectionAbortedError

    def log_message(self, *_):
        pass


def _json(**fields):
    return json.dumps(fields).encode()
