"""health.py ADDRESS: a gRPC server with default settings. Its health check takes a second for each letter of the name."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

import grpc

SERVING = b"\x08\x01"


def check(request, _context):
    time.sleep(len(request[2:]))
    return SERVING


methods = {"Check": grpc.unary_unary_rpc_method_handler(check)}
server = grpc.server(ThreadPoolExecutor(16), [grpc.method_handlers_generic_handler("grpc.health.v1.Health", methods)])
server.add_insecure_port(sys.argv[1])
server.start()
server.wait_for_termination()
