"""What the scenes about a client's conduct share."""

from tests.support.etcd_client import PUT, RANGE, WATCH, prefix_end
from tests.support.scene import header

CLIENT_KINDS = ("watch-gap", "watch-abandoned", "write-repeated", "retry-storm")
JOBS = b"/jobs/"
INTERNAL_ERROR = 2


def watch(wire, now, start=0, key=JOBS, is_prefix=True, call=None, watch_id=0):
    """A watch that etcd creates at revision `now`."""
    create = {1: key} | ({2: prefix_end(key)} if is_prefix else {}) | ({3: start} if start else {})
    created = header(revision=now) | ({2: watch_id} if watch_id else {}) | {3: 1}
    return (call or wire.start(WATCH)).ask({1: create}).answer(created)


def event(call, revision, key=JOBS + b"a", version=1, watch_id=0):
    pair = {1: key, 2: revision if version == 1 else 2, 3: revision, 4: version, 5: b"v"}
    return call.answer(header(revision=revision) | ({2: watch_id} if watch_id else {}) | {11: {2: pair}})


def put(wire, revision, key=JOBS + b"b", value=None):
    wire.unary(PUT, {1: key, 2: value or b"%d" % revision}, header(revision=revision))


def read(wire, revision, key=JOBS, end=None, **more):
    request = {1: key, 2: prefix_end(key) if end is None else end} | ({9: 1} if more.get("count_only") else {})
    wire.unary(RANGE, {number: value for number, value in request.items() if value}, header(revision=revision))


def accused(scene):
    """The kinds of all findings about the client, once the scene is over."""
    scene.conclude()
    return sorted(found.kind for found in scene.findings() if found.kind in CLIENT_KINDS)


def words(found):
    return "\n".join([found.summary, *found.evidence, found.advice])
