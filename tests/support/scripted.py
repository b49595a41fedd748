"""Frames for peers that no real library would send."""

import hpack

from h2scope.wire import frames, grpc


def opening(*following, settings=None):
    return frames.PREFACE + frames.settings(settings or {}) + b"".join(following)


def block(stream, fields, end=False):
    never_indexed = [hpack.NeverIndexedHeaderTuple(name, value) for name, value in fields.items()]
    return frames.header_frames(stream, hpack.Encoder().encode(never_indexed), end, 16_384)


def request(method, stream=1, message=b"", end=True, **headers):
    fields = {":method": "POST", ":scheme": "http", ":path": method, ":authority": "localhost"}
    fields |= {"content-type": "application/grpc", "te": "trailers", **headers}
    return block(stream, fields) + frames.data_frame(stream, grpc.message(message), end)


def response(stream=1, *messages):
    data = b"".join(frames.data_frame(stream, grpc.message(message), False) for message in messages)
    return block(stream, {":status": "200", "content-type": "application/grpc"}) + data


def status(stream, code, message=""):
    fields = {":status": "200", "content-type": "application/grpc", "grpc-status": str(code), "grpc-message": message}
    return block(stream, fields, end=True)


def client_hello(alpn):
    """Written out, since OpenSSL's own differs from one version to the next."""

    def vector(length_size, content):
        return len(content).to_bytes(length_size, "big") + content

    name = b"\0\0" + vector(2, vector(2, b"\0" + vector(2, b"server.test")))
    protocols = b"\0\x10" + vector(2, vector(2, b"".join(vector(1, each.encode()) for each in alpn)))
    hello = b"\3\3" + bytes(33) + vector(2, b"\x13\1") + vector(1, b"\0") + vector(2, name + protocols)
    return b"\x16\3\1" + vector(2, b"\1" + vector(3, hello))
