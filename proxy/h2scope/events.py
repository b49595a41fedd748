"""Everything h2scope reports, as typed records. One event is one line of the log.

Fields are only ever added, so that old logs and old programs keep working. A field at its default is left out of
the JSON.
"""

from datetime import UTC, datetime
from typing import Any, Literal, get_args

import msgspec
from msgspec import field

__all__ = [
    "EVENT_TYPES",
    "FORMAT_VERSION",
    "AnyEvent",
    "Call",
    "Candidate",
    "Certificate",
    "Certificates",
    "CloseKind",
    "Confidence",
    "ConnectionClose",
    "ConnectionOpen",
    "EndKind",
    "Event",
    "Fault",
    "Finding",
    "FrameSummary",
    "Goaway",
    "Inspection",
    "InspectionLost",
    "InternalError",
    "Leader",
    "Lease",
    "Limit",
    "ListenerInfo",
    "Load",
    "LoadRow",
    "LoadTable",
    "LogDropped",
    "Occurrence",
    "OpenStream",
    "PacketsLost",
    "Probe",
    "ProbeStep",
    "Ready",
    "Record",
    "RstStream",
    "Rules",
    "Sender",
    "Severity",
    "Side",
    "Stopped",
    "TlsFacts",
    "Traffic",
    "Watch",
    "decode",
    "encode",
    "json_schema",
    "timestamp",
]  # fmt: skip

FORMAT_VERSION = 1

Side = Literal["client", "upstream"]
Sender = Literal["client", "upstream", "proxy"]
CloseKind = Literal["fin", "reset", "error"]
Inspection = Literal["full", "tls-only", "blind"]
Severity = Literal["info", "warning", "error"]
Confidence = Literal["certain", "likely", "possible"]
# `trailers`: with a gRPC status. `http`: with an HTTP status and none of gRPC's. `end_stream`: a gRPC response that
# just stopped. `goaway`: refused by one. `cut`: the connection ended. `unseen`: inspection ended before the call.
EndKind = Literal["trailers", "http", "end_stream", "rst_stream", "goaway", "cut", "unseen"]


class Record(msgspec.Struct, kw_only=True, omit_defaults=True):
    """A part of an event."""


class Traffic(Record, kw_only=True):
    """What one side had sent on a stream, and for how long it had then been silent."""

    bytes: int
    messages: int
    silence_s: float


class FrameSummary(Record, kw_only=True):
    """A frame header. `at_s` counts from the start of the stream; stream 0 is the connection."""

    at_s: float
    from_: Sender = field(name="from")
    type: str
    stream: int
    length: int
    flags: list[str] = []
    to: Side | None = None


class OpenStream(Record, kw_only=True):
    stream: int
    method: str
    age_s: float
    # See `Call`.
    method_inferred: bool = False
    joined_late: bool = False


class Certificate(Record, kw_only=True):
    subject: str
    issuer: str
    names: list[str]
    not_before: str
    not_after: str
    usages: list[str] = []


class TlsFacts(Record, kw_only=True):
    """One leg's TLS. A session that passes through has one of these, as the client's leg."""

    mode: Literal["passthrough", "terminated"]
    server_name: str | None = None
    alpn_offered: list[str] = []
    alpn: str | None = None
    version: str | None = None
    # True once the proxy finished its handshake or, passing through, once it saw the ServerHello.
    negotiated: bool = False
    # The peer's on a terminated leg, even if it did not verify; the server's when it passes through in clear (TLS 1.2).
    certificate: Certificate | None = None
    alert: str | None = None
    alert_value: int | None = None
    alert_from: Sender | None = None
    # OpenSSL's reason for the failure, such as CERTIFICATE_VERIFY_FAILED, and why it did not verify.
    error: str | None = None
    verify_error: str | None = None
    verify_code: int | None = None
    # Passing through: the bytes of the first few turns, the client's first. TLS 1.3 hides an alert, not its size.
    turns: list[int] = []
    # Passing through: the versions in the client's hello. An older hello names only its newest.
    versions_offered: list[str] = []
    # Passing through: the client's, which travels in clear before TLS 1.3. h2scope has not verified it.
    client_certificate: Certificate | None = None
    # In a capture: a key log opened it; or why the key log that was given did not.
    decrypted: bool = False
    key_error: str | None = None
    cipher: str | None = None


class ListenerInfo(Record, kw_only=True):
    name: str
    listen: str
    upstream: str
    ends_tls: bool = False
    upstream_tls: bool = False
    # The subject of the client certificate that the upstream sees for every client of this listener.
    lends_identity: str | None = None


class Event(Record, kw_only=True, tag_field="event"):
    """The envelope, which `Scope.emit` fills in."""

    v: int = 0
    time: str = ""
    proxy: str = ""
    listener: str | None = None
    conn: int | None = None

    @property
    def event(self) -> str:
        return str(self.__struct_config__.tag)


class Ready(Event, kw_only=True, tag="ready"):
    listeners: list[ListenerInfo]
    admin: str | None
    version: str = ""
    faults: str = ""
    log_calls: bool = False
    # Unknown in the logs of the first release.
    compiled: bool | None = None
    # The capture that `sniff` follows. It has no listeners at first: each server that is seen becomes one.
    capture: str | None = None


class ConnectionOpen(Event, kw_only=True, tag="connection_open"):
    client: str
    upstream: str
    # It was already open when the capture began, so `time` is only when it was first seen.
    joined_late: bool = False


class ConnectionClose(Event, kw_only=True, tag="connection_close"):
    client: str
    upstream: str
    from_: Sender = field(name="from")
    how: CloseKind
    protocol: str
    inspection: Inspection
    routine: bool
    age_s: float
    silence_s: float
    client_bytes: int
    upstream_bytes: int
    calls: int
    # The first hundred; `streams_cut_count` counts them all.
    streams_cut: list[OpenStream]
    streams_cut_count: int
    error: str | None = None
    tls: TlsFacts | None = None
    upstream_tls: TlsFacts | None = None
    user_agent: str | None = None
    rule: str | None = None
    # It was open before the capture began. Its `age_s` is then 0, and its counts are of the captured part.
    joined_late: bool = False


class RstStream(Event, kw_only=True, tag="rst_stream"):
    """`method` and the measurements are null for a stream that the proxy never saw or no longer remembers."""

    from_: Sender = field(name="from")
    stream: int
    code: str
    code_value: int
    method: str | None
    routine: bool
    age_s: float | None
    request: Traffic | None = None
    response: Traffic | None = None
    request_open: bool | None = None
    response_started: bool | None = None
    # The call had already ended, so this reset did not change its outcome.
    after_end: bool = False
    after_trailers: bool = False
    timeout_s: float | None = None
    # Seconds since the client's GOAWAY on this connection, if it sent one.
    since_client_goaway_s: float | None = None
    reason: str | None = None
    client_reports: str | None = None
    user_agent: str | None = None
    server: str | None = None
    rule: str | None = None
    to: Side | None = None
    # See `Call`. The `age_s` of a call that was joined late is null.
    method_inferred: bool = False
    joined_late: bool = False


class Goaway(Event, kw_only=True, tag="goaway"):
    from_: Sender = field(name="from")
    code: str
    code_value: int
    last_stream: int
    debug: str
    routine: bool
    # The first hundred of each; the counts count them all.
    open_streams: list[OpenStream]
    open_count: int
    refused_streams: list[int]
    refused_count: int
    age_s: float = 0.0
    silence_s: float = 0.0
    since_client_goaway_s: float | None = None
    client_reports: str | None = None
    user_agent: str | None = None
    rule: str | None = None
    to: Side | None = None


class Call(Event, kw_only=True, tag="call"):
    stream: int
    method: str
    status: str
    message: str
    started: str
    duration_s: float
    ended: EndKind
    from_: Sender = field(name="from")
    routine: bool
    request: Traffic
    response: Traffic
    request_open: bool
    response_started: bool
    # The HTTP/2 error code, when a reset or a GOAWAY ended it.
    code: str | None = None
    code_value: int | None = None
    http_status: int | None = None
    grpc: bool = True
    protocol: str = "h2"
    timeout_s: float | None = None
    since_client_goaway_s: float | None = None
    # What a dialect knows of the call, such as a lease id or a Consul topic. etcd keys only with --log-keys.
    detail: dict[str, Any] = {}
    user_agent: str | None = None
    server: str | None = None
    frames: list[FrameSummary] = []
    rule: str | None = None
    # The client's address, and the subject of its certificate if the proxy saw one.
    client: str | None = None
    client_subject: str | None = None
    # From the request's `traceparent` and `x-request-id` headers.
    trace_id: str | None = None
    request_id: str | None = None
    # In a capture, `method` and `status` can be `unknown`, or inferred: the one from the shape of the messages, and
    # the other from its place in the trailers.
    method_inferred: bool = False
    status_inferred: bool = False
    # The capture missed its start or some of its frames, so its duration, silences and sizes are lower bounds.
    joined_late: bool = False


class Fault(Event, kw_only=True, tag="fault"):
    rule: str
    fault: str
    stream: int | None
    method: str | None
    at: str = ""
    dry_run: bool = False


class Candidate(Record, kw_only=True):
    """A cause that the evidence leaves open, and the check that would decide."""

    cause: str
    summary: str
    check: str


class Occurrence(Record, kw_only=True):
    """A call that a finding counts or, without `stream`, a connection."""

    time: str
    conn: int
    stream: int | None = None


class Finding(Event, kw_only=True, tag="finding"):
    id: str
    kind: str
    severity: Severity
    confidence: Confidence
    summary: str
    evidence: list[str]
    advice: str
    count: int
    state: Literal["open", "resolved"]
    # The id of the finding that this one follows from.
    caused_by: str | None
    injected: bool
    first_seen: str = ""
    last_seen: str = ""
    # The name of its row in the reference of findings.
    cause: str = ""
    # Of the call that its words describe.
    stream: int | None = None
    # Only a `possible` finding has any.
    candidates: list[Candidate] = []
    # What has since contradicted it. Its `state` is then `resolved`.
    withdrawn: str | None = None
    # The first 10 and the latest 90. It is empty while `conn` and `stream` name the only one.
    occurrences: list[Occurrence] = []


class Lease(Event, kw_only=True, tag="lease"):
    action: Literal["granted", "revoked", "expired", "invalid_ttl"]
    # Hexadecimal, as etcdctl prints it.
    lease: str
    # As granted. For `invalid_ttl` it is the impossible answer, and `granted_s` the grant.
    ttl_s: int | None = None
    granted_s: int | None = None


class Watch(Event, kw_only=True, tag="watch"):
    action: Literal["created", "ended"]
    stream: int
    watch_id: int
    revision: int | None = None
    start_revision: int | None = None
    # When it ends: the revision in the last response that the client got for it, with events or a progress report.
    delivered_revision: int | None = None
    compact_revision: int | None = None
    reason: str | None = None
    # etcd ended or refused the watch without being asked to.
    by_server: bool = False
    key: str | None = None
    # With --key-depth: the first segments of its key.
    prefix: str | None = None


class Leader(Event, kw_only=True, tag="leader"):
    term: int
    previous_term: int | None = None
    cluster: str | None = None
    member: str | None = None
    leader: str | None = None


class ProbeStep(Record, kw_only=True):
    step: str
    ok: bool
    detail: str


class Probe(Event, kw_only=True, tag="probe"):
    target: str
    reason: str
    steps: list[ProbeStep]
    duration_s: float


class Rules(Event, kw_only=True, tag="rules"):
    action: Literal["loaded", "rejected", "added", "removed", "expired", "blind", "doubtful"]
    source: str
    rules: list[str]
    armed: int
    error: str | None = None


class Limit(Event, kw_only=True, tag="limit"):
    limit: str
    value: float
    effect: str
    from_: Sender | None = field(name="from", default=None)
    # Routine events of a flood, which the metrics count and the log leaves out.
    folded: int = 0


class InspectionLost(Event, kw_only=True, tag="inspection_lost"):
    """The proxy could not follow a connection's bytes. It goes on blind, or is closed if it had been edited."""

    from_: Sender = field(name="from")
    reason: str
    closed: bool


class PacketsLost(Event, kw_only=True, tag="packets_lost"):
    """A capture lacks some `bytes` that one side sent or, by the capturing program's own count, some `packets`."""

    reason: str
    from_: Side | None = field(name="from", default=None)
    bytes: int = 0
    packets: int = 0


class Certificates(Event, kw_only=True, tag="certificates"):
    """A listener's certificate files changed. If they are rejected, the old ones stay in use."""

    action: Literal["reloaded", "rejected"]
    error: str | None = None


class InternalError(Event, kw_only=True, tag="internal_error"):
    where: str
    error: str
    traceback: list[str] = []


class LogDropped(Event, kw_only=True, tag="log_dropped"):
    sink: str
    count: int
    error: str | None = None
    # How many of `count` were routine.
    routine: int = 0


class LoadRow(Record, kw_only=True):
    """What one client, method or key prefix asked of the server. A call counts once it has ended."""

    name: str
    calls: int
    errors: int
    # Both ways together, and then each way.
    bytes: int
    request_bytes: int
    response_bytes: int
    # The sum of the calls' durations, leaving out those that are meant to last.
    time_s: float
    watches: int  # open at the end
    watches_opened: int
    # Some of its load may have been counted under `other`, so its figures are lower bounds.
    estimate: bool = False
    # In a capture: how many of the calls had their method inferred.
    calls_inferred: int = 0
    # Of a client. `address` is that of its latest connection.
    subject: str | None = None
    host: str | None = None
    user_agent: str | None = None
    address: str | None = None


class LoadTable(Record, kw_only=True):
    """Heaviest first. With `other`, which holds all that has no row, it adds up to the true totals."""

    rows: list[LoadRow]
    other: LoadRow | None = None


class Load(Event, kw_only=True, tag="load"):
    """One listener's load from `since` until `time`."""

    since: str
    clients: LoadTable
    methods: LoadTable
    # Only with --key-depth or --log-keys.
    prefixes: LoadTable | None = None


class Stopped(Event, kw_only=True, tag="stopped"):
    uptime_s: float
    connections: int
    calls: int
    failed_calls: int
    resets: int
    routine_resets: int
    goaways: int
    routine_goaways: int
    faults: int
    findings: list[str]
    # What came after each listener's last `load` event.
    load: list[Load] = []


AnyEvent = (
    Ready
    | ConnectionOpen
    | ConnectionClose
    | RstStream
    | Goaway
    | Call
    | Fault
    | Finding
    | Lease
    | Watch
    | Leader
    | Probe
    | Rules
    | Limit
    | InspectionLost
    | PacketsLost
    | Certificates
    | InternalError
    | LogDropped
    | Load
    | Stopped
)
EVENT_TYPES: dict[str, type[Event]] = {kind.__struct_config__.tag: kind for kind in get_args(AnyEvent)}

_encoder = msgspec.json.Encoder()
_decoder: msgspec.json.Decoder[Event] = msgspec.json.Decoder(AnyEvent)


def encode(event: Event) -> bytes:
    """One line of JSON, without its newline."""
    return _encoder.encode(event)


def decode(line: bytes | str) -> Event:
    """Read one line of a log. Raises `ValueError` if it is not an event."""
    try:
        return _decoder.decode(line)
    except msgspec.DecodeError as error:
        raise ValueError(str(error)) from None


def timestamp(epoch_seconds: float) -> str:
    """RFC 3339 in UTC, always with microseconds, so that times sort as text."""
    return datetime.fromtimestamp(epoch_seconds, UTC).isoformat(timespec="microseconds")[:-6] + "Z"


def json_schema() -> dict[str, Any]:
    schema = msgspec.json.schema(AnyEvent)
    for kind in EVENT_TYPES.values():
        definition = schema["$defs"][kind.__name__]
        definition["properties"].update(v={"const": FORMAT_VERSION}, time={"type": "string"}, proxy={"type": "string"})
        definition["required"] += ["v", "time", "proxy"]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "h2scope event", **schema}
