"""Scripted etcd traffic through the real core and detectors, on a fake clock."""

import gzip
from itertools import count

import hpack
from hyperframe.frame import DataFrame, GoAwayFrame, HeadersFrame, PingFrame, RstStreamFrame, SettingsFrame

from h2scope.state.limits import Limits
from h2scope.wire.frames import PREFACE
from tests.support.etcd_client import GRANT, KEEP_ALIVE, RANGE
from tests.support.playback import Playback, other
from tests.support.protobuf import encode, framed

CLUSTER, MEMBER = 0xCDF818194E3A8C32, 0x8E9E05C52164694D
CANCEL = 8


def header(term=2, member=MEMBER, cluster=CLUSTER, revision=1):
    return {1: {1: cluster, 2: member, 3: revision, 4: term}}


class Scene(Playback):
    """A playback with a listener for each member."""

    def __init__(self, may_probe=True, log_keys=False, key_depth=0, **limits):
        super().__init__(may_probe=may_probe, log_keys=log_keys, key_depth=key_depth, limits=Limits(**limits))

    def dial(self, listener="a", settings=True, agent=None):
        known, add = self.scope.listeners, self.scope.add_listener
        self.listener = known.get(listener) or add(listener, "127.0.0.1:12379", f"{listener}:2379")
        wire = Http2Wire(self, self.connect(), agent)
        wire.send("client", PREFACE + SettingsFrame().serialize())
        if settings:
            wire.send("upstream", SettingsFrame().serialize())
        return wire

    def answer_probe(self, facts):
        (wish,) = (wish for wish in self.diagnosis.take_wishes() if wish.deep)
        self.probed(wish, facts)

    @property
    def clusters(self):
        return self.interpreter.dialects[0].clusters

    def finding(self, kind):
        (found,) = (found for found in self.diagnosis.findings() if found.kind == kind)
        return found

    @property
    def alarms(self):
        return {
            found.kind for found in (*self.diagnosis.findings(), *self.events("finding")) if found.severity != "info"
        }


class Http2Wire:
    """Both ends of one HTTP/2 connection."""

    def __init__(self, scene, wire, agent=None):
        self._agent = {"user-agent": agent} if agent else {}
        self.scene, self.link, self.send, self.tell, self._close = scene, wire.link, wire.send, wire.tell, wire.close
        self._encoders = {"client": hpack.Encoder(), "upstream": hpack.Encoder()}
        self._ids = count(1, 2)

    def headers(self, side, stream, fields, end=False):
        flags = ["END_HEADERS", "END_STREAM"] if end else ["END_HEADERS"]
        self.send(side, HeadersFrame(stream, self._encoders[side].encode(fields), flags=flags).serialize())

    def goaway(self, side, last_stream=0):
        self.send(side, GoAwayFrame(last_stream_id=last_stream).serialize())

    def ping(self, answered):
        self.send("client", PingFrame(opaque_data=b"12345678").serialize())
        if answered:
            self.send("upstream", PingFrame(opaque_data=b"12345678", flags=["ACK"]).serialize())

    def close(self, side):
        self._close(side)
        self._close(other(side))

    def start(self, method, timeout=None, **metadata):
        call = Exchange(self, next(self._ids))
        fields = {":method": "POST", ":scheme": "http", ":path": method, "content-type": "application/grpc"}
        fields |= {"grpc-encoding": "gzip"} | ({"grpc-timeout": f"{timeout * 1000:.0f}m"} if timeout else {})
        self.headers("client", call.id, fields | self._agent | metadata)
        return call

    def unary(self, method, request=None, response=None, **options):
        self.start(method).ask(request or {}, end=True).answer(header() | (response or {}), **options).finish()

    def read(self, **who):
        self.unary(RANGE, {1: b"key"}, header(**who))

    def fail(self, method, message, status=14, after=0.0):
        call = self.start(method).ask({}, end=True)
        self.scene.wait(after)
        call.finish(status, message)

    def give_up(self, method=RANGE, timeout=1):
        call = self.start(method, timeout).ask({}, end=True)
        self.scene.wait(timeout)
        call.reset("client", CANCEL)

    def keep_alive(self, lease, ttl):
        """A lease that was granted, and renewed once on the stream that this returns."""
        self.unary(GRANT, {1: ttl}, {2: lease, 3: ttl})
        return self.start(KEEP_ALIVE).renew(lease, ttl)


class Exchange:
    """Both ends of one call."""

    def __init__(self, wire, stream):
        self.wire, self.id = wire, stream
        self._response_head = {":status": "200", "content-type": "application/grpc", "grpc-encoding": "gzip"}

    def _data(self, side, data, end=False):
        self.wire.send(side, DataFrame(self.id, data, flags=["END_STREAM"] if end else []).serialize())
        return self

    def ask(self, fields, end=False):
        return self._data("client", framed(encode(fields)), end)

    def hang_up(self):
        return self._data("client", b"", end=True)

    def answer(self, fields, zipped=False, piece=16384):
        if self._response_head:
            self.wire.headers("upstream", self.id, self._response_head)
            self._response_head = {}
        body = fields if isinstance(fields, bytes) else encode(fields)
        message = b"\1" + framed(gzip.compress(body, 0, mtime=0))[1:] if zipped else framed(body)
        for at in range(0, len(message), piece):
            self._data("upstream", message[at : at + piece])
        return self

    def renew(self, lease, ttl):
        return self.ask({1: lease}).answer(header() | {2: lease, 3: ttl})

    def finish(self, status=0, message="", **headers):
        trailers = self._response_head | {"grpc-status": str(status), "grpc-message": message} | headers
        self.wire.headers("upstream", self.id, trailers, end=True)

    def reset(self, side, code):
        self.wire.send(side, RstStreamFrame(self.id, error_code=code).serialize())
