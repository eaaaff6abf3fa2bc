"""A WSGI app that has used its bulkhead before its server forks. Each request is one call to the vendor."""

import os
import urllib.request

import fleetcap

bulkhead = fleetcap.Client().bulkhead("vendor", max_wait=60)
bulkhead.acquire_blocking().release()


@bulkhead
def call(_=None):
    urllib.request.urlopen(os.environ["VENDOR"] + "/ms/30").read()
    return os.getpid()


def app(_, start_response):
    start_response("200 OK", [])
    return [str(call()).encode()]
