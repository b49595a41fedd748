"""What goes wrong only over plain HTTP: in the v2 API, the JSON gateway and the health pages."""

from collections.abc import Collection

from h2scope.diagnosis.calls import failing
from h2scope.diagnosis.cause import Cause, rival
from h2scope.diagnosis.health import SERVER_TROUBLE
from h2scope.diagnosis.signs import Sign, ends
from h2scope.state.observations import Failed, Waiting

# Go's words for a path without a handler. An API that is on has its own for a missing key.
NO_SUCH_PAGE = "404 page not found"
_READ_VERSION = "`h2scope probe` on the upstream gives etcd's version"


def _on(routes: str | tuple[str, ...], *texts: str) -> Sign[Failed]:
    return ends("http", saying=texts, also=lambda call: call.system == "etcd" and call.route.startswith(routes))


def _v2(numbers: Collection[int]) -> Sign[Failed]:
    return ends("http", saying=[f"errorCode {number}:" for number in numbers], also=lambda call: call.system == "etcd")


_CREATED_WITHIN = 2.0

# fmt: off
HELD_WATCH = Cause("etcd-watch-held-back", failing.FAILING_CALLS,
    "Make the proxy on the way pass a streamed response on as it comes ({buffering}).", key="held-watch", count=0,
    when=Sign(Waiting, lambda call: call.route.endswith("/watch") and not call.grpc and call.request.ended
        and call.age > _CREATED_WITHIN and not call.response.header_bytes),
    summary="{method} has had no answer for {age:duration}, though etcd confirms a watch at once", confirmed=True,
    confidence="possible", follows=SERVER_TROUBLE, rivals=[
        rival("etcd-watch-held-back", "a proxy buffers the response", "see whether other calls succeed meanwhile"),
        rival("upstream-hung", "etcd does no work at all", "`h2scope probe` on its own port tells")])
ROWS = [
    Cause("etcd-v2-off", failing.UNSERVED,
        "Use a v3 client, or start etcd with --enable-v2, which is off by default from 3.4 on and gone in 3.6. Only "
        "the client port serves it, and its keys are separate from v3's.", when=_on("/v2/", NO_SUCH_PAGE),
        means="the client uses etcd's v2 API, which is off here", severity="error", confirmed=True),
    Cause("etcd-gateway-prefix", failing.UNSERVED,
        "Have the client use the prefix /v3, or upgrade it. etcd 3.2 serves /v3alpha, 3.3 adds /v3beta, and later "
        "versions serve /v3 and /v3beta.", when=_on("/v3alpha/", NO_SUCH_PAGE),
        means="the JSON gateway has not had the prefix /v3alpha since etcd 3.4", severity="error", confirmed=True),
    Cause("etcd-gateway-off", failing.UNSERVED,
        "Set --enable-grpc-gateway. With a configuration file, etcd 3.4 has it off unless the file says "
        "`enable-grpc-gateway: true`.", when=_on(("/v3/", "/v3beta/"), NO_SUCH_PAGE), severity="error",
        means="this port has no JSON gateway under that prefix", confirmed=True, rivals=[
            rival("etcd-gateway-off", "the gateway is turned off", "look for enable-grpc-gateway in etcd's settings"),
            rival("etcd-gateway-too-old", "etcd is older than 3.4, and has /v3beta (3.3) or /v3alpha", _READ_VERSION),
            rival("api-not-served", "this is the peer or metrics port, or a grpc-proxy", "check the port")]),
    Cause("etcd-no-such-health-page", failing.UNSERVED,
        "Ask for /health, or upgrade etcd.", when=_on(("/livez", "/readyz"), NO_SUCH_PAGE), severity="warning",
        means="/livez and /readyz came with etcd 3.4.29 and 3.5.11, on the client and metrics ports", confirmed=True),
    Cause("etcd-gateway-needs-post", failing.FAILING_CALLS, "Use POST with a JSON body, for reads too.",
        when=_on("/v3", "Method Not Allowed"), means="the JSON gateway takes only POST", severity="warning",
        confirmed=True),
    Cause("etcd-gateway-needs-base64", failing.FAILING_CALLS, "Encode every key and value in base64.",
        when=_on("/v3", "illegal base64 data", "invalid value for bytes"), severity="warning",
        means="a key or a value in the JSON is not base64", confirmed=True),
    Cause("etcd-gateway-bad-json", failing.FAILING_CALLS,
        "Send one JSON object with the field names and types of etcd's .proto file, and check the shell's quoting.",
        when=_on("/v3", "invalid character", "json: cannot unmarshal", "syntax error (line"), severity="warning",
        means="the body is not the JSON that this call takes", confirmed=True),
    Cause("etcd-gateway-common-name", failing.FAILING_CALLS,
        "Give this client a certificate without a CN and have it log in with a password, or use gRPC.",
        when=_on("/v3", "CommonName of client sending a request against gateway"), severity="error",
        means="with authentication on, the JSON gateway refuses a client certificate that has a CN", confirmed=True),
    Cause("etcd-host-not-listed", failing.FAILING_CALLS,
        "Add the name that clients dial, which may be a proxy's, to --host-whitelist. The list does not apply to TLS.",
        when=_on("/", "the Host header was unrecognized"), means="the request's host is not in etcd's --host-whitelist",
        severity="error", confirmed=True),
    Cause("etcd-not-ready", failing.FAILING_CALLS,
        "`h2scope probe` on the member tells a missing leader from a slow disk or an alarm.",
        when=_on(("/livez", "/readyz"), "linearizable_read failed", "serializable_read failed",
            "data_corruption failed", "non_learner failed"), means="that check of the member's own has failed"),
    Cause("etcd-v2-login", failing.LOGIN,
        "Send the user and password by basic authentication, and grant the user's role this path. The v2 API has its "
        "own users and roles.", when=_v2([110]), means="the v2 API's authentication refused the call"),
    # Most of these come with HTTP 403, which is not about a login here.
    Cause("etcd-v2-wrong-node", failing.FAILING_CALLS,
        "Use a key where a key is wanted. A directory needs dir=true, and recursive=true to be deleted with its keys.",
        when=_v2([102, 104, 107, 108]), means="the operation does not fit this kind of key or directory",
        severity="info", confirmed=True),
    Cause("etcd-v2-history-gone", failing.FAILING_CALLS,
        "Read the key again, and watch from that answer's X-Etcd-Index plus 1.", when=_v2([400, 401]), severity="info",
        means="the v2 API keeps only the last 1,000 events of all keys, and none across a recovery"),
    Cause("etcd-v2-bad-form", failing.FAILING_CALLS, "Correct the field that the error names. A TTL is whole seconds.",
        when=_v2([201, 202, 203, 209, 210, 211, 212]), means="a field of the request is missing or malformed",
        confirmed=True),
]
