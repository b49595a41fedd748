"""Consul: the Subscribe call behind its streaming backend, and its HTTP API."""

import re
from typing import Any
from urllib.parse import parse_qs, unquote_to_bytes

from h2scope.connection.dialect import Dialect, Glimpses, Guess, HttpAnswer
from h2scope.connection.reader import MessageReader
from h2scope.diagnosis.phrases import Phrases
from h2scope.diagnosis.rows import rows_in
from h2scope.state.link import Link
from h2scope.state.load import LOCAL, READ, WRITE
from h2scope.state.stream import Route, Stream
from h2scope.state.units import parse_duration
from h2scope.systems.consul import causes, errors, inference, limits, type_bytes
from h2scope.systems.consul.causes import SUBSCRIBE
from h2scope.wire.first_bytes import Opening
from h2scope.wire.paths import keep_known
from h2scope.wire.protobuf import BYTES, Fields
from h2scope.wire.text import wire_text

_TOPICS = (
    "Unknown", "ServiceHealth", "ServiceHealthConnect", "MeshConfig", "ServiceResolver", "IngressGateway",
    "ServiceIntentions", "ServiceList", "ServiceDefaults", "APIGateway", "TCPRoute", "HTTPRoute", "InlineCertificate",
    "BoundAPIGateway", "IPRateLimit", "SamenessGroup", "JWTProvider", "ExportedServices", "FileSystemCertificate",
)  # fmt: skip
# SubscribeRequest. Field 3 is the ACL token, and is never read.
_TOPIC, _KEY, _INDEX, _DATACENTER, _WILDCARD, _NAMED_SUBJECT = 1, 2, 4, 5, 9, 10
# Event. Any other field is a payload.
_EVENT_INDEX, _END_OF_SNAPSHOT, _NEW_SNAPSHOT = 1, 2, 3
_LONG_LIVED = re.compile(r"/envoy\.service\.\w+\.v\w+\.\w+/(Stream|Delta)|/hashicorp\.consul\.[\w.]+/(Watch|Stream)")

# After these the next part of the path is an operation; after the others it is a key or a name.
_ROUTE = re.compile(
    r"/v1/(?:(?:acl|agent|catalog|connect|coordinate|event|health|internal|operator|session|status)/[^/]+"
    r"|config|discovery-chain|kv|peerings?|query|snapshot|txn)(?=/|$)"
)
# A client can put anything in an operation's place, so longer words must be Consul's.
_WORDS = frozenset((
    "audit-hash", "auth-method", "auth-methods", "authorize", "autopilot", "binding-rule", "binding-rules", "bootstrap",
    "catalog", "checks", "config", "connect", "coordinate", "create", "datacenters", "deregister", "destroy",
    "discovery-chain", "federation-state", "federation-states", "force-leave", "gateway-services", "health", "ingress",
    "intentions", "internal", "keyring", "leader", "license", "logout", "maintenance", "members", "metrics", "monitor",
    "node-services", "operator", "peering", "peerings", "policies", "policy", "register", "reload", "replication",
    "segment", "service", "service-virtual-ip", "services", "session", "snapshot", "status", "templated-policies",
    "templated-policy", "tokens", "update", "utilization", "version",
))  # fmt: skip
_KV = "/v1/kv/"
_ENDLESS_ROUTES = ("/v1/agent/monitor", "/v1/snapshot")
_DEFAULT_WAIT, _LONGEST_WAIT = 300.0, 600.0
# An error's body can quote the request, so only Consul's own phrases are kept.
_PHRASES = Phrases(rows_in(causes, errors, limits))
_QUOTED, _QUOTED_IN_JSON = re.compile(r'"(?:\\.|[^"\\])*"?'), re.compile(r'\\".*?(?:\\"|$)')
_GRPC_STATUS = re.compile(r"rpc error: code = [A-Za-z]{2,20}")
_PERMISSION = re.compile(
    r"lacks permission '(?:acl|agent|event|intention|key|keyring|mesh|node|operator|peering|query|service|session)"
    r":(?:read|list|write)'"
)


class SubscribeReader(MessageReader):
    """Keeps the call's `detail` current: what it asked for, and how far its snapshot got."""

    def request(self, link: Link, stream: Stream, data: bytes, start: int, end: int, now: float) -> None:
        detail: dict[str, Any] = {"topic": _TOPICS[0], "key": "", "index": 0}
        fields = Fields(data, start, end)
        while fields.next():
            if fields.kind == BYTES:
                if fields.number == _KEY:
                    detail["key"] = wire_text(fields.content(), 128)
                elif fields.number == _DATACENTER:
                    detail["datacenter"] = wire_text(fields.content(), 128)
                elif fields.number == _NAMED_SUBJECT and (subject := fields.nested()).next() and subject.number == 1:
                    detail["key"] = wire_text(subject.content(), 128)
            elif fields.number == _TOPIC:
                detail["topic"] = _TOPICS[fields.value] if fields.value < len(_TOPICS) else str(fields.value)
            elif fields.number == _INDEX:
                detail["index"] = fields.value
            elif fields.number == _WILDCARD and fields.value:
                detail["key"] = "*"
        stream.detail = detail | {"snapshot": "not needed" if detail["index"] else "incomplete", "events": 0}

    def response(self, link: Link, stream: Stream, data: bytes, start: int, end: int, now: float) -> None:
        detail = stream.detail
        if detail is None:
            return
        fields = Fields(data, start, end)
        while fields.next():
            if fields.number == _EVENT_INDEX:
                detail["last_index"] = fields.value
            elif fields.number == _END_OF_SNAPSHOT:
                detail["snapshot"] = "complete"
            elif fields.number == _NEW_SNAPSHOT:
                detail.update(snapshot="incomplete", index_too_old=True)
            else:
                detail["events"] += 1


class ConsulDialect(Dialect):
    name, protocols, private_alpn = "Consul", type_bytes.PROTOCOLS, ("consul/",)

    def recognise(self, data: bytes) -> Opening | None:
        return type_bytes.recognise(data)

    def describe(self, route: Route) -> MessageReader | None:
        if route.name == SUBSCRIBE or _LONG_LIVED.match(route.name):
            route.system, route.long_lived, route.is_watch = self.name, True, True
        elif route.name.startswith("/hashicorp.consul."):
            route.system = self.name
        return SubscribeReader(request_bytes=4096, response_bytes=32) if route.name == SUBSCRIBE else None

    def guess(self, link: Link, glimpses: Glimpses) -> Guess | None:
        return Guess(frozenset([SUBSCRIBE])) if inference.is_subscription(glimpses) else None

    def http_route(self, path: str) -> str | None:
        found = _ROUTE.match(path)
        return keep_known(found[0], _WORDS) if found else None

    def http_request(self, stream: Stream, query: bytes) -> None:
        if stream.route.name.endswith(_ENDLESS_ROUTES):
            stream.long_lived = True
        values = {name: given[0] for name, given in parse_qs(query[:2048].decode("latin-1")).items()}
        if values.get("index", "0").strip("0") or "hash" in values:
            stream.long_lived = stream.is_watch = True
            stream.detail = {"blocking": True, "wait_s": _wait(values.get("wait", ""))}
        flags = {part.partition(b"=")[0] for part in query[:2048].split(b"&")}
        # Only a consistent read asks the quorum. Any other is answered by the leader alone.
        is_read = stream.verb in (b"GET", b"HEAD")
        stream.work = (READ if b"consistent" in flags else LOCAL) if is_read else WRITE
        if stream.route.name == "/v1/session/create":
            stream.route.creates = "sessions"
        if stream.path.startswith(_KV):
            stream.extent = "for a whole tree" if is_read and flags & {b"recurse", b"keys"} else ""
            if self.scope.reads_keys():
                self.scope.note_key(stream, unquote_to_bytes(stream.path.removeprefix(_KV)))

    def http_response(self, link: Link, stream: Stream, answer: HttpAnswer, now: float) -> None:
        if any(name.startswith(b"x-consul-") for name in answer.headers):
            stream.route.is_served = True
        if answer.status >= 400:
            body = answer.body.decode("latin-1")
            stream.message = _error_in(body)
            stream.route.is_served |= bool(stream.message or errors.ORDINARY.search(body))
        if stream.detail is not None and (backend := answer.headers.get(b"x-consul-query-backend")):
            stream.detail["backend"] = wire_text(backend, 32)


def _error_in(body: str) -> str:
    # A key in quotes must not pass for one of Consul's phrases.
    body = (_QUOTED_IN_JSON if body.startswith("{") else _QUOTED).sub('""', body)
    phrase, status, permission = _PHRASES.find(body), _GRPC_STATUS.search(body), _PERMISSION.search(body)
    if phrase and permission:
        phrase = f"{phrase} … {permission[0]}"
    return " desc = ".join(filter(None, [status and status[0], phrase]))


def _wait(text: str) -> float:
    try:
        return min(parse_duration(text) or _DEFAULT_WAIT, _LONGEST_WAIT)
    except ValueError:
        return _DEFAULT_WAIT
