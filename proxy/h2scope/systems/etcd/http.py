"""etcd over plain HTTP: the v2 API, the JSON gateway to v3, and /health."""

import re
from typing import NamedTuple

import msgspec

from h2scope.connection.dialect import HttpAnswer
from h2scope.diagnosis.phrases import Phrases
from h2scope.diagnosis.rows import rows_in
from h2scope.state.link import Link
from h2scope.state.stream import Stream
from h2scope.systems.etcd import errors, http_errors, limits
from h2scope.systems.etcd.clusters import MOST_URLS, Clusters
from h2scope.systems.etcd.errors import V2_RAFT_INTERNAL
from h2scope.wire.paths import keep_known
from h2scope.wire.text import wire_text

# The parts of a path that name an operation. A client can put anything there, so longer words must be etcd's.
_ROUTE = re.compile(
    r"(/v2/(?:keys|members|machines|auth|stats)"
    r"|/v3(?:alpha|beta)?/(?:watch|(?:kv|lease|cluster|maintenance|auth|lock|election)(?:/[^/]+){1,2})"
    r"|/health|/livez|/readyz|/version)(?:/|$)"
)
_WORDS = frozenset((
    "authenticate", "campaign", "changepw", "cluster", "compaction", "defragment", "delete", "deleterange", "disable",
    "downgrade", "election", "enable", "hashkv", "health", "keepalive", "leader", "leases", "machines", "maintenance",
    "member", "members", "observe", "proclaim", "promote", "readyz", "remove", "resign", "revoke", "snapshot", "status",
    "timetolive", "transfer-leadership", "unlock", "update", "version",
))  # fmt: skip
_WAITS = ("/watch", "/lease/keepalive", "/lock/lock", "/election/campaign", "/election/observe", "/snapshot")
_LISTS = ("/v2/members", "/v2/machines")
_CLIENT_URLS = re.compile(rb'"clientURLs":\[([^\]]*)')
_URL = re.compile(rb"https?://[\w.:\[\]-]+")
# As Go's ParseBool reads it.
_V2_WAIT = re.compile(rb"(?:^|&)wait=(?:true|True|TRUE|[1tT])(?:&|$)")
_V2_CODE = re.compile(rb'"errorCode":\s*([0-9]{1,4})')
# By code, what a v2 error's `cause` holds. That of a failed comparison or of a malformed form holds values.
_CAUSE_IS_AN_ERROR = range(V2_RAFT_INTERNAL, 400)
_CAUSE_IS_AT_MOST_A_KEY = (100, *range(102, 111), *range(200, 210), 211, 212, 400, 401)
_PHRASES = Phrases(rows_in(errors, http_errors, limits))


class V2Error(NamedTuple):
    code: int
    message: str
    cause: str

    def describe(self, with_key: bool = False) -> str:
        may_tell = self.code in _CAUSE_IS_AN_ERROR or (with_key and self.code in _CAUSE_IS_AT_MOST_A_KEY)
        cause = f" ({self.cause})" if self.cause and may_tell else ""
        return f"errorCode {self.code}: {self.message}{cause}" if self.message else f"errorCode {self.code}"


class _ErrorBody(msgspec.Struct, rename={"code": "errorCode"}):
    code: int = 0
    message: str = ""
    cause: str = ""
    health: str = ""
    reason: str = ""


def route_of(path: str) -> str | None:
    match = _ROUTE.match(path)
    return keep_known(match[1], _WORDS) if match else None


def note_request(stream: Stream, query: bytes) -> None:
    route = stream.route.name
    stream.wants_body = route == "/health" or route in _LISTS
    stream.answers_at_once = route.endswith("/watch")
    stream.is_watch = stream.answers_at_once or (route.endswith("/v2/keys") and bool(_V2_WAIT.search(query)))
    stream.long_lived |= stream.is_watch or route.endswith(_WAITS)


def note_response(clusters: Clusters, link: Link, stream: Stream, answer: HttpAnswer, now: float) -> None:
    cluster_id = answer.headers.get(b"x-etcd-cluster-id", b"")
    if re.fullmatch(rb"[0-9a-f]{1,16}", cluster_id):
        cluster = clusters.find(link, int(cluster_id, 16), now)
        term = answer.headers.get(b"x-raft-term", b"")
        if re.fullmatch(rb"[0-9]{1,18}", term):
            clusters.note_term(link, stream, cluster, int(term), now)
        cluster.v2_seen_at, stream.route.is_served = now, True
    if answer.status == 200 and stream.route.name in _LISTS:
        listed = b" ".join(_CLIENT_URLS.findall(answer.body)) if answer.body.startswith(b"{") else answer.body
        stream.add_detail("client_urls", [wire_text(url, 200) for url in _URL.findall(listed)[:MOST_URLS]])
    if answer.status < 400:
        return
    body = _decode(answer.body)
    if error := v2_error(answer.body):
        stream.message = error.describe(clusters.scope.log_keys)
        stream.add_detail("error_code", error.code)
    elif body.health:
        stream.message = _text(f"health {body.health}" + (f": {body.reason}" if body.reason else ""))
    elif body.message.startswith(("etcdserver: ", "context ")):
        stream.message, stream.route.is_served = _text(body.message), True
    elif phrase := _PHRASES.find(body.message or answer.body.decode("latin-1")):
        # The gateway's other errors can quote the request.
        stream.message = phrase
        stream.route.is_served |= phrase != http_errors.NO_SUCH_PAGE


def v2_error(content: bytes) -> V2Error | None:
    """The code is found even when a long key pushed the end of the JSON out of sight."""
    match = _V2_CODE.search(content)
    if match is None:
        return None
    body = _decode(content)
    return V2Error(int(match[1]), _text(body.message), _text(body.cause))


def _decode(content: bytes) -> _ErrorBody:
    try:
        return msgspec.json.decode(content, type=_ErrorBody)
    except (ValueError, RecursionError):
        return _ErrorBody()


def _text(text: str) -> str:
    return wire_text(text.encode(errors="replace"))
