"""grpc-java, with Netty as its server's transport."""

from collections.abc import Mapping

from h2scope.catalogue import Product
from h2scope.diagnosis import symptoms
from h2scope.diagnosis.calls import capacity, cuts, failing, goaways, keepalives, sizes
from h2scope.diagnosis.cause import Also, Cause, rival
from h2scope.diagnosis.rows import Row
from h2scope.diagnosis.settings import setting
from h2scope.diagnosis.signs import ends, said
from h2scope.state.observations import Failed
from h2scope.wire import codes
from h2scope.wire.clients import Library

_NO_LIMIT = 2**31 - 1


def _has_its_order(settings: Mapping[int, int]) -> bool:
    return list(settings) == [codes.MAX_CONCURRENT_STREAMS, codes.INITIAL_WINDOW_SIZE, codes.MAX_HEADER_LIST_SIZE]


def _is_its_doing(call: Failed) -> bool:
    return call.link.makers.server == "grpc-java" and not call.at_deadline


def _cancels_large_request(call: Failed) -> bool:
    is_large = call.request.message_size > sizes.DEFAULT_MESSAGE_LIMIT
    return is_large and call.request_silence < 1 and not (call.at_deadline or call.response.bytes)


# fmt: off
_SERVER: list[Row] = [
    setting("grpc-java-max-inbound-message-size", "maxInboundMessageSize", "request-message", "4MiB",
        "Send less at once, or raise maxInboundMessageSize on the server's builder.",
        says=[sizes.would_not_read("gRPC message exceeds maximum size"),
            # Older releases only cancel the call, and log why.
            ends("rst_stream", by="upstream", code="CANCEL", also=_cancels_large_request)],
        ends=[ends("rst_stream", code="CANCEL")]),
    setting("grpc-java-max-inbound-metadata-size", "maxInboundMetadataSize", "request-headers", "8KiB",
        "Shrink the metadata (often a token), or raise maxInboundMetadataSize on the server's builder.",
        says=[said("exceeded Metadata size soft limit")],
        ends=[ends(http=[431]), ends("rst_stream", code="PROTOCOL_ERROR"), said("Header size exceeded")]),
    setting("grpc-java-max-concurrent-calls", "maxConcurrentCallsPerConnection", "streams", "no limit",
        "Raise maxConcurrentCallsPerConnection on the server's builder, or spread long streams over more connections.",
        ends=[ends("rst_stream", code="REFUSED_STREAM")]),
    setting("grpc-java-executor", "executor", "workers", "no limit",
        "Give the server's executor more threads. With directExecutor, no handler may block. A lock or a pool that "
        "every handler takes does the same."),
    setting("grpc-java-permit-keepalive-time", "permitKeepAliveTime", "pings", "5m",
        "Raise the client's keepalive time ({keepalive-time}), or lower permitKeepAliveTime on the server's builder.",
        ends=[goaways.dismisses("ENHANCE_YOUR_CALM", "too_many_pings")]),
    setting("grpc-java-keepalive-timeout", "keepAliveTimeout", "ping-answer", "20s",
        f"{keepalives.CLIENT_PAUSED} keepAliveTimeout on the server's builder.", ends=[keepalives.gives_up()]),
    setting("grpc-java-max-connection-age", "maxConnectionAge", "connection-age", "off",
        "Raise or remove maxConnectionAgeGrace, or maxConnectionAge, on the server's builder. Or have clients resume "
        "their streams.", ends=[ends(after_goaway="max_age")], parent=cuts.RECYCLED),
    setting("grpc-java-max-connection-idle", "maxConnectionIdle", "connection-idle", "off",
        "It ends only connections without calls. Keep the client's retries on, or raise maxConnectionIdle on the "
        "server's builder.", ends=[ends("goaway", after_goaway="max_idle")]),
    setting("grpc-java-max-rst-frames", "maxRstFramesPerWindow", "resets", "off",
        "Cancel less often, or raise maxRstFramesPerWindow on the server's builder. A missed deadline is a cancel too.",
        says=[goaways.dismisses("ENHANCE_YOUR_CALM", "too_many_rststreams")]),
    setting("grpc-java-handshake-timeout", "handshakeTimeout", "other", "120s",
        "A client must finish TLS and send its SETTINGS in this time. Raise handshakeTimeout on the server's builder."),
    Also(sizes.HEADERS_TOO_LARGE, said("header size exceeded")),
    Also(sizes.REQUEST_TOO_LARGE, said("exceeds maximum size")),
    Also(failing.UNIMPLEMENTED, ends(status=["UNIMPLEMENTED"], saying=["Method not found:"])),
    Cause("grpc-java-handler-throws", failing.FAILING_CALLS,
        "Correct the handler, or have it catch the exception and pass a Status to onError. The stack is in the "
        "server's log.", when=said("Application error processing RPC"), severity="warning",
        means="the handler or an interceptor threw an exception"),
    Cause("grpc-java-error-without-status", failing.FAILING_CALLS,
        "Have the handler pass a Status with a description to onError. grpc-java sends nothing of any other exception, "
        "so read the server's log.", means="the handler failed, most often with an exception that is not a Status",
        when=ends("trailers", status=["UNKNOWN"], also=lambda call: _is_its_doing(call) and not call.message)),
    Cause("grpc-java-method-not-written", failing.UNIMPLEMENTED,
        "Override this method in the service's class, and do not call super from it. The answer comes from the "
        "generated base class.", when=said("Method … is unimplemented"), severity="warning",
        means="the method is declared there, but has no handler"),
    Cause("grpc-java-unreadable-request", failing.FAILING_CALLS,
        "Generate both sides from the same .proto, and send this method's own request type.",
        when=said("Invalid protobuf byte sequence"), means="the server cannot decode a message"),
    Cause("grpc-java-not-one-request", failing.FAILING_CALLS,
        "Generate both sides from the same .proto: they disagree on whether this method streams its requests.",
        when=ends(status=["INTERNAL"], saying=["Half-closed without a request", "Too many requests"],
            also=lambda call: call.request.messages != 1), means="the method takes exactly one request message"),
    Cause("grpc-java-not-one-response", failing.FAILING_CALLS,
        "Have the handler call onNext exactly once before onCompleted, or call onError.",
        when=ends(status=["INTERNAL"], saying=["Completed without a response", "Too many responses"]),
        means="the handler gave no response, or several"),
    Cause("grpc-java-cancels", failing.RESET,
        "grpc-java cancels a call that it cannot go on with, and logs why. Read the server's log.",
        when=ends("rst_stream", by="upstream", code="CANCEL", also=_is_its_doing), is_fallback=True, rivals=[
            rival("grpc-java-cancels", "it could not write the response", "read the server's log"),
            rival("grpc-java-not-one-response", "the handler gave no response, or several",
                "look for `Cancelling the stream` in the server's log"),
            rival("grpc-java-max-inbound-message-size", "the request is over maxInboundMessageSize",
                "look for `exceeds maximum size` in the server's log")]),
]
_CLIENT = [
    setting("grpc-java-client-max-inbound-message-size", "maxInboundMessageSize", "response-message", "4MiB",
        "Read in pages ({page-size}), or raise maxInboundMessageSize on the client's channel builder.",
        ends=[sizes.DECLINES], in_client=True),
    setting("grpc-java-client-max-inbound-metadata-size", "maxInboundMetadataSize", "response-headers", "8KiB",
        "Shorten the server's error text or trailers, or raise maxInboundMetadataSize on the client's channel builder.",
        ends=[sizes.OVER_CLIENT_HEADER_LIMIT], in_client=True),
    setting("grpc-java-client-keepalive-timeout", "keepAliveTimeout", "ping-answer", "20s",
        f"{keepalives.SERVER_PAUSED} keepAliveTimeout on the client's channel builder.", ends=[keepalives.gives_up()],
        in_client=True),
    setting("grpc-java-idle-timeout", "idleTimeout", "connection-idle", "30m",
        "The client closes a connection without calls, and dials again for the next. Raise idleTimeout to keep it.",
        in_client=True),
]
PRODUCT = Product("grpc-java", resembles=_has_its_order,
    settings=lambda own: _has_its_order(own) and own[codes.MAX_CONCURRENT_STREAMS] == _NO_LIMIT,
    library=Library("grpc-java", "RST_STREAM closed stream. HTTP/2 error code: {name}", error_goaway_fails="refused",
        reset_statuses={codes.NO_ERROR: codes.UNAVAILABLE,
        codes.ERROR_NAMES.index("HTTP_1_1_REQUIRED"): codes.UNKNOWN}),
    rows=[*_SERVER, *_CLIENT],
    hints={
        "add-codec": "grpc-java: decompressorRegistry",
        "max-streams": "grpc-java: maxConcurrentCallsPerConnection",
        "never-idle-pings": "Or set permitKeepAliveWithoutCalls, and a lower permitKeepAliveTime, in grpc-java.",
        "reload-grace": "grpc-java: awaitTermination before shutdownNow",
        "reset-budget": "grpc-java: maxRstFramesPerWindow",
    },
    client_hints={
        "authority": "grpc-java: overrideAuthority",
        "idle-pings": "grpc-java: keepAliveWithoutCalls",
        "keepalive-time": "grpc-java: keepAliveTime",
    },
    prints={
        "Network closed for unknown reason": symptoms.CLOSED,
        "Maximum number of RST frames reached": goaways.CONNECTION_CUT,
        "Stream IDs have been exhausted": capacity.STREAM_LIMIT,
    })
