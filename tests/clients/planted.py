"""A small etcd client that is careful, unless it is told to have a bug.

    python planted.py HOST:PORT PREFIX [--parts watch,lease,write] [--seconds N] [--deadline N] [--bug NAME]...

It watches PREFIXw/, holds a lease, and writes numbered keys. With --seconds it then checks that each write happened
just once, and exits. `--parts feed` only writes to PREFIXw/, as a background for the watch.
"""

import argparse
import itertools
import os
import queue
import sys
import threading
import time
import traceback
from pathlib import Path

import grpc

sys.path.insert(0, str(Path(__file__).parents[2]))
from tests.support.protobuf import Message, encode

BUGS = {
    "resumes-from-now": "It watches again with no revision.",
    "trusts-created": "It takes the revision of `created` for its own, before the backlog has come.",
    "stops-at-clean-end": "It watches again only after an error.",
    "no-back-off": "It watches again at once.",
    "stops-renewing": "It opens no second keep-alive stream.",
    "renews-too-late": "It waits for longer than the TTL before it opens another keep-alive stream.",
    "retries-blindly": "It sends a plain Put again after any error.",
    "drops-the-error": "It waits for ever for the answer to a write that failed.",
    "assumes-success": "It takes a write that failed for done.",
    "fails-loudly": "It exits at the first error. That is no bug.",
}
TTL = 4
PAUSE = 0.2

parser = argparse.ArgumentParser()
parser.add_argument("address")
parser.add_argument("prefix", type=str.encode)
parser.add_argument("--parts", default="watch,lease,write")
parser.add_argument("--seconds", type=float)
parser.add_argument("--deadline", type=float, default=2)
parser.add_argument("--bug", action="append", default=[], choices=BUGS)
options = parser.parse_args()
bugs, prefix = options.bug, options.prefix
channel = grpc.insecure_channel(options.address, [("grpc.initial_reconnect_backoff_ms", 200)])


class BackOff:
    def __init__(self):
        self.seconds = 0.05

    def wait(self, error):
        if error and "fails-loudly" in bugs:
            raise error
        time.sleep(self.seconds)
        self.seconds = min(2 * self.seconds, 0.8)


def call_once(method, fields):
    return Message(channel.unary_unary(f"/etcdserverpb.{method}")(encode(fields), timeout=options.deadline))


def call(method, fields):
    """Only for calls that are safe to repeat."""
    back_off = BackOff()
    while True:
        try:
            return call_once(method, fields)
        except grpc.RpcError as error:
            back_off.wait(error)


def stream(method, requests):
    answers = channel.stream_stream(f"/etcdserverpb.{method}")(iter(requests.get, None))
    try:
        yield from map(Message, answers)
    finally:
        answers.cancel()
        requests.put(None)


def watch():
    keys = {1: prefix + b"w/", 2: prefix + b"w0"}
    revision, back_off = call("KV/Range", keys).message(1).uint(3), BackOff()
    for attempt in itertools.count():
        requests, error = queue.Queue(), None
        requests.put(encode({1: keys | {3: 0 if attempt and "resumes-from-now" in bugs else revision + 1}}))
        try:
            for answer in stream("Watch/Watch", requests):
                if answer.uint(4):  # cancelled, as after a compaction
                    revision = call("KV/Range", keys).message(1).uint(3)
                    break
                if answer.uint(3) and attempt and "trusts-created" in bugs:
                    revision = answer.message(1).uint(3)
                for event in answer.messages(11):
                    revision, back_off = event.message(2).uint(3), BackOff()
            else:
                if "stops-at-clean-end" in bugs:
                    return
        except grpc.RpcError as caught:
            error = caught
        if "no-back-off" not in bugs:
            back_off.wait(error)


def lease():
    while True:
        granted, back_off, is_alive = call("Lease/LeaseGrant", {1: TTL}).sint(2), BackOff(), True
        while is_alive:
            requests, error = queue.Queue(), None
            requests.put(encode({1: granted}))
            try:
                for answer in stream("Lease/LeaseKeepAlive", requests):
                    if not (is_alive := answer.sint(3) > 0):
                        break
                    back_off = BackOff()
                    threading.Timer(TTL / 4, requests.put, [encode({1: granted})]).start()
            except grpc.RpcError as caught:
                error = caught
            if "stops-renewing" in bugs:
                return
            if "renews-too-late" in bugs and is_alive:
                time.sleep(TTL + 1)
            back_off.wait(error)


def write():
    count = round(options.seconds / PAUSE) if options.seconds else sys.maxsize
    for number in range(count):
        put = {1: b"%sc/%06d" % (prefix, number), 2: b"x"}
        if "retries-blindly" in bugs:
            call("KV/Put", put)
        elif "drops-the-error" in bugs or "assumes-success" in bugs:
            try:
                call_once("KV/Put", put)
            except grpc.RpcError:
                time.sleep(3600 if "drops-the-error" in bugs else 0)
        else:
            call("KV/Txn", {1: {1: 0, 2: 0, 3: put[1], 4: 0}, 2: {2: put}})  # only if the key has no version yet
        time.sleep(PAUSE)
    versions = [pair.uint(4) for pair in call("KV/Range", {1: prefix + b"c/", 2: prefix + b"c0"}).messages(2)]
    assert versions == [1] * count, f"{count} keys were written, and their versions are {versions}"


def feed():
    for number in itertools.count():
        call("KV/Put", {1: b"%sw/%d" % (prefix, number), 2: b"x"})
        time.sleep(PAUSE / 2)


def run(part):
    try:
        part()
    except Exception:
        traceback.print_exc()
        os._exit(1)


parts = {name: threading.Thread(target=run, args=[globals()[name]]) for name in options.parts.split(",")}
for thread in parts.values():
    thread.start()
if "write" in parts:
    parts["write"].join()
else:
    threading.Event().wait(options.seconds)
os._exit(0)
