"""post.py CLIENT URL BYTES TIMES: prints the status and fleetcap's refusal, or else the body, of each POST."""

import sys
import urllib.error
import urllib.request

import httpx

client, url, size, times = sys.argv[1:]
body = b"x" * int(size)


def with_urllib():
    try:
        with urllib.request.urlopen(url, body) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.status, error.headers["Fleetcap-Rejected"]


def with_httpx(session):
    response = session.post(url, content=body)
    return response.status_code, response.headers.get("Fleetcap-Rejected", response.text)


with httpx.Client(http1=client != "httpx-h2", http2=client == "httpx-h2", timeout=60) as session:
    for _ in range(int(times)):
        print(*(with_urllib() if client == "urllib" else with_httpx(session)))
