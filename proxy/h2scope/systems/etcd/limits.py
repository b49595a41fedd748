"""The timers and limits of etcd and of its grpc-proxy."""

import re

from h2scope.diagnosis.calls import goaways, sizes
from h2scope.diagnosis.cause import Cause, rival
from h2scope.diagnosis.settings import setting
from h2scope.diagnosis.signs import ends, said
from h2scope.state.limits import KIB
from h2scope.state.observations import Failed
from h2scope.systems.etcd import errors
from h2scope.systems.etcd.findings import alarms

_WOULD_NOT_READ = "received message larger than max"
_LIMIT = re.compile(r"vs\. ([0-9]{1,12})")
# gRPC itself refuses a request that is this much over --max-request-bytes.
_OVERHEAD = 512 * KIB


def _limit_in(call: Failed) -> int:
    found = _LIMIT.search(call.message) if call.system == "etcd" else None
    return int(found[1]) if found else 0


def _is_over_request_limit(call: Failed) -> bool:
    size = call.request.message_size if call.grpc else call.request.bytes
    return call.system == "etcd" and size > max(_OVERHEAD, _limit_in(call))


# fmt: off
ROWS = [
    setting("etcd-max-request-bytes", "--max-request-bytes", "request-message", "1.5MiB",
        "Send less at once, or raise --max-request-bytes on every member. Over 10 MiB is not recommended.",
        says=[said(errors.TOO_LARGE), ends(saying=[_WOULD_NOT_READ], also=_is_over_request_limit)],
        confidence="certain", confirmed=True),
    setting("etcd-max-txn-ops", "--max-txn-ops", "other", "128",
        "Split the transaction, or raise --max-txn-ops on every member.", says=[said(errors.TOO_MANY_OPERATIONS)],
        confidence="certain", confirmed=True),
    setting("etcd-keepalive-min-time", "--grpc-keepalive-min-time", "pings", "5s",
        "Raise the client's keepalive time ({keepalive-time}), or lower etcd's --grpc-keepalive-min-time (5s).",
        ends=[goaways.dismisses("ENHANCE_YOUR_CALM", "too_many_pings")], confirmed=True),
    setting("etcd-keepalive-timeout", "--grpc-keepalive-timeout", "ping-answer", "20s",
        "etcd sends a PING after --grpc-keepalive-interval (2h) of silence, and closes the connection if no answer "
        "comes. Find what stalls the client, or raise --grpc-keepalive-timeout."),
    setting("etcd-max-concurrent-streams", "--max-concurrent-streams", "streams", "no limit",
        "Raise --max-concurrent-streams, or have the client share its watch and keep-alive streams, or open more "
        "connections. {separate-port}"),
    # A member sends up to 2 GiB, so a lower limit on sending is a proxy's.
    setting("etcd-proxy-max-send-bytes", "grpc-proxy --max-send-bytes", "other", "1.5MiB",
        "Send less at once, or raise --max-send-bytes on etcd's grpc-proxy, and --max-request-bytes on the members.",
        says=[ends(saying=["trying to send message larger than max"],
            also=lambda call: 0 < _limit_in(call) < call.request.bytes)],
        parent=sizes.MESSAGE_TOO_LARGE, confirmed=True),
    setting("etcd-proxy-max-recv-bytes", "grpc-proxy --max-recv-bytes", "other", "2GiB",
        "Read in pages, or raise --max-recv-bytes on etcd's grpc-proxy.",
        says=[ends(saying=[_WOULD_NOT_READ], also=lambda call: call.request.message_size < _limit_in(call))],
        parent=sizes.MESSAGE_TOO_LARGE, confirmed=True),
    Cause("etcd-request-over-4mib", sizes.MESSAGE_TOO_LARGE,
        "Send less at once. A member's limit follows --max-request-bytes, but no flag raises a grpc-proxy's.",
        when=ends(saying=[_WOULD_NOT_READ],
            also=lambda call: call.request.message_size > _limit_in(call) == 4096 * KIB),
        summary="{sender} refused a request of {request.message_size:size} to {method}, as it reads at most 4MiB",
        confidence="possible", rivals=[
            rival("etcd-request-over-4mib", "it is a grpc-proxy's fixed limit", "send it straight to a member"),
            rival("etcd-max-request-bytes", "--max-request-bytes is 3.5MiB", "look it up in the member's settings")]),
    # These show as errors that have rows of their own, or not at all.
    setting("etcd-quota-backend-bytes", "--quota-backend-bytes", "other", "2GiB", alarms.NOSPACE.advice),
    setting("etcd-auth-token-ttl", "--auth-token-ttl", "other", "300s",
        "Have clients log in again on `invalid auth token`, or raise --auth-token-ttl."),
    setting("etcd-election-timeout", "--election-timeout", "other", "1s",
        "A request times out after 5 s plus twice this time. Streams that require a leader end after three times this "
        "time without one. Keep it at ten times the peers' round trip or more."),
    setting("etcd-auto-compaction-retention", "--auto-compaction-retention", "other", "off",
        "Reads and watches of older revisions fail. Keep more history than the slowest client needs."),
    setting("etcd-cors", "--cors", "other", "any origin",
        "etcd answers other origins without Access-Control-Allow-Origin, so only the browser shows an error. Add the "
        "page's origin to --cors."),
]
