"""python follower.py HOST:PORT careful|abandons|storms|loud [CA_FILE]

A client of tests/support/grpc_service.py, which is not etcd. It follows one stream for ever.
"""

import sys
import time
from pathlib import Path

import grpc

address, manner, *ca = sys.argv[1:]
if ca:
    channel = grpc.secure_channel(address, grpc.ssl_channel_credentials(Path(ca[0]).read_bytes()))
else:
    channel = grpc.insecure_channel(address)
pause = 0.05
while True:
    try:
        for _ in channel.unary_stream("/test.Service/Count")(b"1000000 0 0.1"):
            pause = 0.05
        if manner == "abandons":
            time.sleep(3600)
    except grpc.RpcError:
        if manner == "loud":
            raise
    if manner != "storms":
        time.sleep(pause)
        pause = min(2 * pause, 0.4)
