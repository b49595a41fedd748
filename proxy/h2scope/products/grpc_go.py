"""grpc-go."""

from collections.abc import Mapping

from h2scope.catalogue import Product
from h2scope.diagnosis import reaching, symptoms, tls
from h2scope.diagnosis.calls import cuts, failing, goaways, keepalives, sizes
from h2scope.diagnosis.cause import Also, Cause
from h2scope.diagnosis.rows import Row
from h2scope.diagnosis.settings import setting
from h2scope.diagnosis.signs import ends, said
from h2scope.wire import codes
from h2scope.wire.clients import Library

# Go's own HTTP/2 server has the last three in another order.
_ORDER = (
    codes.MAX_FRAME_SIZE,
    codes.MAX_CONCURRENT_STREAMS,
    codes.INITIAL_WINDOW_SIZE,
    codes.MAX_HEADER_LIST_SIZE,
    codes.HEADER_TABLE_SIZE,
)


def _is_own(settings: Mapping[int, int]) -> bool:
    return settings.get(codes.MAX_FRAME_SIZE) == 16_384 and list(settings) == [one for one in _ORDER if one in settings]


# fmt: off
_SERVER: list[Row] = [
    setting("grpc-go-max-recv-msg-size", "MaxRecvMsgSize", "request-message", "4MiB",
        "Send less at once, or pass a larger grpc.MaxRecvMsgSize to grpc.NewServer.", confidence="certain",
        says=[sizes.would_not_read("grpc: received message larger than max", "after decompression larger than max")]),
    setting("grpc-go-max-send-msg-size", "MaxSendMsgSize", "response-message", "2GiB",
        "Read in pages, or pass a larger grpc.MaxSendMsgSize to grpc.NewServer. If the handler passes on the error of "
        "a call of its own, raise MaxCallSendMsgSize for that call.",
        says=[said("trying to send message larger than max")]),
    setting("grpc-go-max-header-list-size", "MaxHeaderListSize", "request-headers", "16MiB",
        "Shrink the metadata (often a token), or pass a larger grpc.MaxHeaderListSize to grpc.NewServer.",
        ends=[ends("rst_stream", code="FRAME_SIZE_ERROR")]),
    setting("grpc-go-max-concurrent-streams", "MaxConcurrentStreams", "streams", "no limit",
        "Raise grpc.MaxConcurrentStreams, or spread long streams over more connections.",
        ends=[ends("rst_stream", code="REFUSED_STREAM")]),
    setting("grpc-go-min-time", "EnforcementPolicy.MinTime", "pings", "5m",
        "Raise the client's keepalive time ({keepalive-time}), or lower MinTime in the server's "
        "keepalive.EnforcementPolicy. PINGs with no call open also need PermitWithoutStream there.",
        ends=[goaways.dismisses("ENHANCE_YOUR_CALM", "too_many_pings")]),
    setting("grpc-go-keepalive-timeout", "ServerParameters.Timeout", "ping-answer", "20s",
        f"{keepalives.CLIENT_PAUSED} Timeout in the server's keepalive.ServerParameters.",
        ends=[keepalives.gives_up()]),
    setting("grpc-go-max-connection-age", "MaxConnectionAge", "connection-age", "off",
        "Raise or remove MaxConnectionAgeGrace, or MaxConnectionAge, in the server's keepalive.ServerParameters. Or "
        "have clients resume their streams.", ends=[ends(after_goaway="")], parent=cuts.RECYCLED),
    setting("grpc-go-max-connection-idle", "MaxConnectionIdle", "connection-idle", "off",
        "It ends only connections without calls. Keep the client's retries on, or raise MaxConnectionIdle in the "
        "server's keepalive.ServerParameters.", ends=[ends("goaway", after_goaway="max_idle")]),
    setting("grpc-go-connection-timeout", "ConnectionTimeout", "other", "120s",
        "A client must finish TLS and send its preface in this time. Raise grpc.ConnectionTimeout."),
    Also(sizes.HEADERS_TOO_LARGE, said("header list size")),
    Also(failing.UNIMPLEMENTED, ends(status=["UNIMPLEMENTED"], saying=["unknown service"])),
    Cause("grpc-go-unknown-method", failing.UNIMPLEMENTED,
        "The server was built from another version of the .proto than the client. Deploy a server that has this "
        "method, or check the spelling and the case of its name.", severity="warning", confirmed=True,
        when=said("unknown method … for service"), means="it has the service, but not this method"),
    Cause("grpc-go-method-not-written", failing.UNIMPLEMENTED,
        "Give the type that is registered a method of exactly this name, or register the right type. The answer comes "
        "from the generated Unimplemented server that it embeds.", severity="warning",
        when=said("method … not implemented"), means="the method is declared there, but has no handler"),
    Cause("grpc-go-unreadable-request", failing.FAILING_CALLS,
        "Generate both sides from the same .proto, and send this method's own request type. A `string` field must be "
        "UTF-8, so use `bytes` for anything else.", means="the server cannot decode the request", confirmed=True,
        when=said("grpc: error unmarshalling request", "grpc: failed to unmarshal the received message")),
    Cause("grpc-go-unwritable-response", failing.FAILING_CALLS,
        "Correct the handler's response: it must not be nil, its `string` fields must be UTF-8, and its type must "
        "suit the server's codec.", when=said("grpc: error while marshaling"),
        means="the server cannot encode its own response"),
    Cause("grpc-go-response-over-4gib", failing.FAILING_CALLS,
        "No setting allows such a message. Send the response as a stream of smaller ones.",
        when=said("grpc: message too large"), means="the response is larger than gRPC can frame"),
    Cause("grpc-go-bad-compression", failing.FAILING_CALLS,
        "Turn compression off in the client, or have it name the codec that it really uses in `grpc-encoding`.",
        when=said("grpc: failed to decompress the", "grpc: failed to read decompressed data"),
        means="the request is not valid {request.encoding}"),
    Cause("grpc-go-not-one-request", failing.FAILING_CALLS,
        "Generate both sides from the same .proto: they disagree on whether this method streams its requests.",
        when=said("cardinality violation: received no request", "cardinality violation: received multiple request"),
        means="the method takes exactly one request message"),
    Cause("grpc-go-bad-binary-metadata", failing.FAILING_CALLS,
        "Send base64 under a name that ends in `-bin`, or drop that ending. Check that no proxy joins several values.",
        when=said("malformed binary metadata"), means="a `-bin` header is not base64"),
    Cause("grpc-go-headers-sent-twice", failing.FAILING_CALLS,
        "Have the handler and its interceptors call SetHeader before the first message, and SendHeader at most once.",
        when=said("SendHeader called multiple times", "the stream is done or WriteHeader was already called"),
        means="the handler set headers after they had been sent"),
    # grpc-go does not catch a panic. This is what an interceptor that does usually passes on.
    Cause("grpc-go-handler-panics", failing.FAILING_CALLS,
        "This is a bug in the handler. Its stack is in the server's log.", severity="warning",
        when=ends(status=["INTERNAL", "UNKNOWN"], saying=["runtime error: invalid memory address",
            "runtime error: index out of range", "runtime error: slice bounds", "panic caught", "panic triggered"]),
        means="the handler panicked"),
    Cause("grpc-authz-policy", failing.LOGIN,
        "Allow this caller and method in the server's gRPC authorization policy.",
        when=said("unauthorized RPC request rejected", "Unauthorized RPC rejected"),
        means="the server's authorization policy denies it"),
    Cause("grpc-go-xds-route", failing.FAILING_CALLS,
        "Correct the server's listener and routes in the xDS control plane.",
        when=said("error from xDS configuration", "the incoming RPC did not match a configured"),
        means="the server's xDS configuration has no usable route for it"),
]
_CLIENT = [
    setting("grpc-go-max-call-recv-msg-size", "MaxCallRecvMsgSize", "response-message", "4MiB",
        "Read in pages ({page-size}), or raise MaxCallRecvMsgSize in the client.",
        ends=[sizes.DECLINES], in_client=True),
    setting("grpc-go-client-max-header-list-size", "WithMaxHeaderListSize", "response-headers", "16MiB",
        "Shorten the server's error text or trailers, or raise grpc.WithMaxHeaderListSize in the client.",
        ends=[sizes.OVER_CLIENT_HEADER_LIMIT], in_client=True),
    setting("grpc-go-client-keepalive-timeout", "ClientParameters.Timeout", "ping-answer", "20s",
        f"{keepalives.SERVER_PAUSED} Timeout in the client's keepalive.ClientParameters, which etcd's client calls "
        "DialKeepAliveTimeout and etcdctl --keepalive-timeout.", ends=[keepalives.gives_up()], in_client=True,
        confirmed=True),
    setting("grpc-go-idle-timeout", "WithIdleTimeout", "connection-idle", "30m",
        "The client closes a connection without calls, and dials again for the next. grpc.WithIdleTimeout(0) keeps it.",
        in_client=True),
]
PRODUCT = Product("grpc-go", settings=_is_own,
    library=Library("grpc-go", "stream terminated by RST_STREAM with error code: {name}",
        reset_statuses={codes.FLOW_CONTROL_ERROR: codes.RESOURCE_EXHAUSTED}, unknown_reset_status=codes.UNKNOWN),
    rows=[*_SERVER, *_CLIENT],
    hints={
        "add-codec": "grpc-go: import google.golang.org/grpc/encoding/gzip",
        "age-grace": "MaxConnectionAgeGrace",
        "max-send": "MaxSendMsgSize",
        "max-streams": "grpc-go: MaxConcurrentStreams",
        "never-idle-pings": "Or set PermitWithoutStream, and a lower MinTime, in grpc-go's EnforcementPolicy.",
        "reload-grace": "grpc-go: GracefulStop before Stop",
    },
    client_hints={
        "idle-pings": "PermitWithoutStream",
        "keepalive-time": "grpc-go: Time in keepalive.ClientParameters, which etcd's client calls DialKeepAliveTime",
    },
    prints={
        "context deadline exceeded": symptoms.DEADLINE,
        "transport is closing | connection closed | EOF": symptoms.CLOSED,
        "http2: frame too large | unexpected content-type | HTTP status code": symptoms.WEB_ANSWER,
        "Request Entity Too Large": sizes.REQUEST_TOO_LARGE,
        "trying to send message…larger than max": symptoms.OVER_SEND_LIMIT,
        "connection refused": reaching.UPSTREAM_DOWN,
        "server closed the stream without sending trailers": symptoms.NO_TRAILERS,
        "too_many_pings": goaways.TOO_MANY_PINGS,
        "first record does not look like a TLS handshake": [tls.PLAINTEXT_TO_TLS, tls.TLS_TO_PLAINTEXT],
        "no TLS config found for ALPN": tls.ALPN_MISMATCH,
        "x509: certificate is valid for": tls.NAME_MISMATCH,
        "certificate has expired": tls.CERT_EXPIRED,
        "signed by unknown authority": tls.CERT_UNTRUSTED,
        "bad certificate | certificate required": tls.CLIENT_CERT_REJECTED,
        "remote error: tls: internal error": [tls.PRIVATE_ALPN, tls.TLS_TO_PLAINTEXT, tls.HANDSHAKE_FAILED],
    })
