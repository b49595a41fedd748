"""Error texts that say next to nothing, and what h2scope goes by to tell their causes apart. For the manual."""

from typing import NamedTuple

from h2scope.diagnosis import health, hops, reaching, tls
from h2scope.diagnosis.calls import capacity, failing, goaways, sizes, timeouts, violations
from h2scope.diagnosis.cause import Cause


class Symptom(NamedTuple):
    title: str
    signs: dict[Cause, str]


# fmt: off
DEADLINE = Symptom("A deadline passed", {
    reaching.UPSTREAM_DOWN: "The dial fails.",
    tls.PLAINTEXT_TO_TLS: "The port closes without a byte, and answers a probe's TLS hello.",
    tls.TLS_TO_PLAINTEXT: "The port closes without a byte, and answers a probe in plaintext.",
    **dict.fromkeys((tls.CERT_UNTRUSTED, tls.NAME_MISMATCH, tls.CERT_EXPIRED),
        "The client leaves on seeing the certificate."),
    tls.CLIENT_CERT_REJECTED: "The server leaves right after the handshake.",
    reaching.NO_PROXY_HEADER: "Every preface gets GOAWAY PROTOCOL_ERROR, and a probe with a PROXY header is answered.",
    capacity.STREAM_LIMIT: "Every stream slot is taken, and the call never reaches the wire.",
    capacity.FLOW_STALL: "A flow-control window stays at zero.",
    health.HUNG: "PINGs are answered, and a probe's read outlives its own deadline.",
    health.FROZEN: "Not even PINGs are answered.",
    health.NO_LEADER: "The server names no leader.",
    failing.DEADLINE: "The call arrived and the server is well, but the answer was too slow.",
})
RESET = Symptom("A stream was reset", {
    timeouts.STREAM_TIMEOUT: "Code 0, 1, 2 or 8, after the same silence or at the same age each time.",
    timeouts.MISSING_TRAILERS: "Code 0, and the response ends with no status at no particular time.",
    violations.PROTOCOL_VIOLATION: "Code 1 at once, or code 3, 6 or 9.",
    capacity.FLOW_STALL: "Code 2, after the client had stopped reading.",
    sizes.METADATA_TOO_LARGE: "Code 2, with large trailers.",
    hops.DROPPED_STREAMS: "Code 5 or 8, right after the client's own GOAWAY.",
    capacity.STREAM_LIMIT: "Code 7, with more streams than the upstream announced.",
    goaways.TOO_MANY_PINGS: "Code 11, from a GOAWAY that says so.",
    failing.CALM: "Code 11 under load, which is a limit of the sender's and not bandwidth.",
    hops.HOP_FAULT: "Any code, where two proxies show that the hop between them made it.",
    failing.RESET: "Any code with no pattern, which often comes from a proxy whose backend died.",
})
CLOSED = Symptom("The connection was closed", {
    tls.PLAINTEXT_TO_TLS: "No byte comes back, and a probe's TLS hello is answered.",
    reaching.CLOSES_MUTELY: "No byte comes back to anything, as from a TCP balancer with a dead backend.",
    reaching.PROXY_PROTOCOL: "A PROXY header comes ahead of the preface.",
    goaways.CONNECTION_CUT: "It had worked. After a round silence it is an idle timer; with the port closed, a "
    "restart.",
})
NO_TRAILERS = Symptom("The response stopped without a status", {
    timeouts.STREAM_TIMEOUT: "It comes after a round silence.",
    goaways.CONNECTION_CUT: "A GOAWAY follows.",
    reaching.BACKEND_DOWN: "The HTTP status is 502 or 503, which gRPC's C core can miss on a streaming call.",
    timeouts.MISSING_TRAILERS: "It is none of these.",
})
WEB_ANSWER = Symptom("The answer was not gRPC", {
    reaching.BACKEND_DOWN: "The HTTP status is 502 or 503.",
    timeouts.STREAM_TIMEOUT: "The HTTP status is 408 or 504.",
    sizes.REQUEST_TOO_LARGE: "The HTTP status is 413.",
    sizes.HEADERS_TOO_LARGE: "The HTTP status is 431.",
    reaching.NOT_GRPC: "The HTTP status is another, such as 404 or 0, or the port speaks only HTTP/1.",
    tls.PLAINTEXT_TO_TLS: "A probe finds TLS on the port.",
})
OVER_SEND_LIMIT = Symptom("A message was over the limit for sending", {
    sizes.MESSAGE_TOO_LARGE: "Nothing but a cancel, if the limit is the client's own: the request never leaves the "
    "client, so there is no finding. Send less at once, or raise the client's limit for sending.",
    sizes.WOULD_NOT_SEND: "The server ends the call with this text, so the limit is the server's.",
})
