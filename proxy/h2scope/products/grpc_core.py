"""gRPC's C core, which is under grpcio and the libraries for C++, Ruby and PHP."""

from h2scope.catalogue import Product
from h2scope.diagnosis import health, symptoms, tls
from h2scope.diagnosis.calls import cuts, failing, goaways, keepalives, sizes
from h2scope.diagnosis.cause import Also, Cause
from h2scope.diagnosis.rows import Row
from h2scope.diagnosis.settings import setting
from h2scope.diagnosis.signs import Sign, ends, said
from h2scope.state.observations import SeenLink
from h2scope.wire import codes
from h2scope.wire.clients import Library

_TRUE_BINARY_METADATA = 0xFE03
_METADATA = "grpc.max_metadata_size and grpc.absolute_max_metadata_size"
_KEEPALIVE_RAN_OUT = keepalives.gives_up("keepalive_timeout", "keepalive watchdog timeout")
_PING_RAN_OUT = keepalives.gives_up("ping_timeout", "ping timeout")

# fmt: off
_SERVER: list[Row] = [
    setting("grpc-core-max-receive-message-length", "grpc.max_receive_message_length", "request-message", "4MiB",
        "Send less at once, or raise grpc.max_receive_message_length in the server's options.",
        says=[sizes.would_not_read("SERVER: Received message larger than max", "Decompressed message larger than max")],
        ends=[said("Received message larger than max")], confidence="certain", confirmed=True),
    setting("grpc-core-max-send-message-length", "grpc.max_send_message_length", "response-message", "no limit",
        "Read in pages, or raise grpc.max_send_message_length in the server's options.",
        says=[said("SERVER: Sent message larger than max")], ends=[said("Sent message larger than max")],
        confidence="certain", confirmed=True),
    setting("grpc-core-max-metadata-size", "grpc.max_metadata_size", "request-headers", "8KiB",
        f"Shrink the metadata (often a token), or raise {_METADATA} in the server's options. Between the two, 8KiB "
        "and 16KiB by default, it refuses calls at random.", confidence="certain", confirmed=True,
        says=[ends(saying=["metadata size exceeds"], also=lambda call: "Stream removed" not in call.message)]),
    setting("grpc-core-max-concurrent-streams", "grpc.max_concurrent_streams", "streams", "no limit",
        "Raise grpc.max_concurrent_streams in the server's options, or spread long streams over more connections.",
        ends=[ends("rst_stream", code="REFUSED_STREAM")]),
    setting("grpc-core-max-incoming-connections", "grpc.max_allowed_incoming_connections", "connections", "no limit",
        "Have clients share their channels, or raise grpc.max_allowed_incoming_connections in the server's options.",
        ends=[Sign(SeenLink, lambda link: not link.upstream.bytes, looks="a close without a byte"), ends("cut")],
        confirmed=True),
    setting("grpc-core-thread-quota", "ResourceQuota::SetMaxThreads", "open-calls", "no limit",
        "Raise SetMaxThreads of the C++ server's ResourceQuota, or make fewer calls at once. It also says this when "
        "the system lets it start no more threads.", says=[said("Server Threadpool Exhausted")],
        parent=failing.SHEDDING, severity="warning"),
    setting("grpc-core-memory-quota", "ResourceQuota::Resize", "other", "no limit",
        "Give the server's ResourceQuota more memory, or send fewer large messages at once.",
        says=[said("Buffers full", "Server is under memory pressure"),
            goaways.dismisses("ENHANCE_YOUR_CALM", "Buffers full")], parent=failing.SHEDDING, severity="warning"),
    setting("grpc-core-max-pending-requests", "grpc.server.max_pending_requests", "open-calls", "1000",
        "The application takes calls more slowly than they come. Give it more workers, or raise "
        "grpc.server.max_pending_requests and grpc.server.max_pending_requests_hard_limit.",
        says=[said("Too many pending requests for this server")], parent=failing.SHEDDING, severity="warning"),
    setting("grpc-core-max-unrequested-time", "grpc.server_max_unrequested_time_in_server", "age", "30s",
        "The application did not take the call in time. Give it more workers, find what blocks it, or raise "
        "grpc.server_max_unrequested_time_in_server.",
        ends=[ends(by="upstream", status=["CANCELLED"], also=lambda call: call.age >= 29 and not call.response.bytes)]),
    setting("grpc-core-min-ping-interval", "grpc.http2.min_ping_interval_without_data_ms", "pings", "5m",
        "Raise the client's keepalive time ({keepalive-time}), or lower grpc.http2.min_ping_interval_without_data_ms "
        "(5 minutes) in the server's options. It forgives grpc.http2.max_ping_strikes (2) early PINGs.",
        ends=[goaways.dismisses("ENHANCE_YOUR_CALM", "too_many_pings")], confirmed=True),
    setting("grpc-core-keepalive-timeout", "grpc.keepalive_timeout_ms", "ping-answer", "20s",
        f"{keepalives.CLIENT_PAUSED} grpc.keepalive_timeout_ms in the server's options.", ends=[_KEEPALIVE_RAN_OUT]),
    setting("grpc-core-ping-timeout", "grpc.http2.ping_timeout_ms", "ping-answer", "60s",
        f"{keepalives.CLIENT_PAUSED} grpc.http2.ping_timeout_ms and grpc.keepalive_timeout_ms in the server's options.",
        ends=[_PING_RAN_OUT], confirmed=True),
    setting("grpc-core-max-connection-age", "grpc.max_connection_age_ms", "connection-age", "off",
        "Raise or remove grpc.max_connection_age_grace_ms, or grpc.max_connection_age_ms, in the server's options. Or "
        "have clients resume their streams.", ends=[ends(after_goaway="max_age")], parent=cuts.RECYCLED,
        # A proxy passes on the status, but not the GOAWAY.
        says=[ends(saying=["max connection age"], also=lambda call: not call.link.upstream.goaway)], confirmed=True),
    setting("grpc-core-max-connection-idle", "grpc.max_connection_idle_ms", "connection-idle", "off",
        "It ends only connections without calls. Keep the client's retries on, or raise grpc.max_connection_idle_ms "
        "in the server's options.", ends=[ends("goaway", after_goaway="idle")]),
    setting("grpc-core-handshake-timeout", "grpc.server_handshake_timeout_ms", "other", "120s",
        "A client must finish TLS and send its SETTINGS in this time. Raise grpc.server_handshake_timeout_ms."),
    setting("grpc-core-settings-timeout", "grpc.http2.settings_timeout", "other", "60s or more",
        "Find why the client does not acknowledge SETTINGS, or raise grpc.http2.settings_timeout.",
        says=[goaways.dismisses("SETTINGS_TIMEOUT")], parent=goaways.CONNECTION_CUT),
    Cause("grpc-core-stopped-at-once", cuts.DRAINED,
        "Give the server a grace when it stops, as with server.stop(30), so that open calls can finish.",
        when=goaways.dismisses("INTERNAL_ERROR", "Cancelling all calls"), confidence="certain", confirmed=True,
        summary="{sender} is shutting down, and cancelled its open calls at once"),
    Cause("grpc-core-shutting-down", failing.FAILING_CALLS,
        "Nothing to do after a restart, if clients retry. To let calls finish, give the server a longer grace.",
        when=ends(status=["UNAVAILABLE"], saying=["Cancelling all calls", "Server shutdown"]),
        means="the server is shutting down"),
    Cause("grpc-cpp-handler-throws", failing.FAILING_CALLS,
        "Catch the exception in the C++ handler, log it and return a status. gRPC itself keeps nothing of it.",
        when=said("Unexpected error in RPC handling"), means="the handler threw an exception", severity="warning"),
    Cause("grpc-core-bad-compression", failing.FAILING_CALLS,
        "Turn compression off in the client, or have it name the codec that it really uses in `grpc-encoding`.",
        when=said("Decompression failed due to", "Unexpected error decompressing data"), confirmed=True,
        means="the request is not valid {request.encoding}"),
    Also(sizes.HEADERS_TOO_LARGE, said("metadata size exceeds")),
    Also(sizes.REQUEST_TOO_LARGE, said("message…larger than max")),
    # Its server's last words when a hop has half-closed the connection toward it. One that only reports its own
    # backend's close does so at once, not after a silence.
    Also(cuts.LOST_WITH_CONNECTION,
        ends(also=lambda call: call.message == "Socket closed" and call.response_silence >= 0.9)),
]
_PYTHON: list[Row] = [
    setting("grpcio-max-workers", "max_workers", "workers", "",
        "Raise max_workers of the server's ThreadPoolExecutor: each call holds a thread until it ends, a stream "
        "too. In C++, raise the resource quota's threads. A lock that every handler takes does the same.",
        confirmed=True),
    setting("grpcio-maximum-concurrent-rpcs", "maximum_concurrent_rpcs", "open-calls", "no limit",
        "Raise maximum_concurrent_rpcs of grpc.server, and max_workers with it, or have clients back off and retry. "
        "An open stream counts for as long as it lasts.", says=[said("Concurrent RPC limit exceeded")],
        parent=failing.SHEDDING, severity="warning", confidence="certain", confirmed=True),
    Also(failing.UNIMPLEMENTED, ends(status=["UNIMPLEMENTED"], saying=["Method not found!"])),
    Cause("grpcio-handler-raises", failing.FAILING_CALLS,
        "Correct the handler, or have it catch the exception and call context.abort with a fitting status. The "
        "traceback is in the server's log, if Python's logging is set up.", severity="warning", confirmed=True,
        when=said("Exception calling application", "Exception iterating responses", "Unexpected <class",
            "Calling application raised unprintable Exception"), means="the handler raised an exception"),
    Cause("grpcio-interceptor-raises", failing.FAILING_CALLS,
        "Correct the server's interceptor or generic handler. The traceback is in the server's log.", confirmed=True,
        when=said("Error in service handler!"), severity="warning",
        means="an interceptor raised an exception before the handler ran"),
    Cause("grpcio-unreadable-request", failing.FAILING_CALLS,
        "Generate both sides from the same .proto, and send this method's own request type.", confirmed=True,
        when=said("Exception deserializing request!"), means="the server cannot decode the request"),
    Cause("grpcio-unwritable-response", failing.FAILING_CALLS,
        "Have the handler return this method's response message on every path. It returned None or another type, or "
        "it is a generator or a coroutine where none is expected.", severity="warning", confirmed=True,
        when=said("Failed to serialize response!"), means="the server cannot encode what its handler returned"),
    Cause("grpcio-no-request", failing.UNIMPLEMENTED,
        "Generate both sides from the same .proto: they disagree on whether this method streams its requests.",
        when=said("requires exactly one request message"), severity="warning", confirmed=True,
        means="the method is there, but the client sent no request message"),
    Cause("grpcio-method-not-written", failing.UNIMPLEMENTED,
        "Give the servicer a method of exactly this name, or add the right servicer to the server. The answer comes "
        "from its generated base class.", when=said("Method not implemented!"), severity="warning", confirmed=True,
        means="the method is declared there, but has no handler"),
]
_CLIENT = [
    setting("grpc-core-client-max-receive-message-length", "grpc.max_receive_message_length", "response-message",
        "4MiB", "Read in pages ({page-size}), or raise grpc.max_receive_message_length in the client's channel.",
        ends=[sizes.DECLINES], in_client=True, confirmed=True),
    setting("grpc-core-client-max-metadata-size", "grpc.max_metadata_size", "response-headers", "8KiB",
        f"Shorten the server's error text or trailers, or raise {_METADATA} in the client's channel.",
        ends=[sizes.OVER_CLIENT_HEADER_LIMIT], in_client=True, confirmed=True),
    setting("grpc-core-client-keepalive-timeout", "grpc.keepalive_timeout_ms", "ping-answer", "20s",
        f"{keepalives.SERVER_PAUSED} grpc.keepalive_timeout_ms in the client's channel.", ends=[_KEEPALIVE_RAN_OUT],
        in_client=True),
    setting("grpc-core-client-ping-timeout", "grpc.http2.ping_timeout_ms", "ping-answer", "60s",
        f"{keepalives.SERVER_PAUSED} grpc.http2.ping_timeout_ms and grpc.keepalive_timeout_ms in the client's channel.",
        ends=[_PING_RAN_OUT], in_client=True, confirmed=True),
    setting("grpc-core-client-idle-timeout", "grpc.client_idle_timeout_ms", "connection-idle", "30m",
        "The client closes a connection without calls, and dials again for the next. Raise "
        "grpc.client_idle_timeout_ms to keep it.", in_client=True),
]
PRODUCT = Product("gRPC C core", rank=10, settings=lambda own: _TRUE_BINARY_METADATA in own,
    library=Library("grpc-c/", "Received RST_STREAM with error code {number}",
        no_trailers_status=codes.UNKNOWN, retries_refused=False),
    rows=[*_SERVER, *_PYTHON, *_CLIENT],
    hints={
        "age-grace": "grpc.max_connection_age_grace_ms",
        "max-metadata": _METADATA,
        "max-request": "grpc.max_receive_message_length",
        "max-send": "grpc.max_send_message_length",
        "max-streams": "grpc.max_concurrent_streams",
        "reuse-port": "on unless grpc.so_reuseport is 0",
        "metadata-default": "From 8KiB, gRPC's C core refuses at random.",
        "never-idle-pings": "Or set grpc.keepalive_permit_without_calls in the server's options too.",
        "reload-grace": "the grace of server.stop",
    },
    client_hints={
        "authority": "grpc.default_authority",
        "idle-pings": "grpc.keepalive_permit_without_calls",
        "keepalive-time": "grpc.keepalive_time_ms",
        "no-retry": "grpcio does not do so by itself",
        "override-name": "grpc.ssl_target_name_override",
    },
    prints={
        "Deadline Exceeded": symptoms.DEADLINE,
        "Socket closed | Connection reset by peer": symptoms.CLOSED,
        "Received http2 header with status | Expected SETTINGS frame as the first frame": symptoms.WEB_ANSWER,
        "Data frame with END_STREAM flag received": symptoms.NO_TRAILERS,
        "Too many pings": goaways.TOO_MANY_PINGS,
        "max connection age | Cancelling all calls": goaways.CONNECTION_CUT,
        "GOAWAY received; Error code: N": [goaways.CONNECTION_CUT, sizes.METADATA_TOO_LARGE],
        "ping timeout | keepalive watchdog timeout": health.FROZEN,
        "WRONG_VERSION_NUMBER | Handshake read failed": [tls.TLS_TO_PLAINTEXT, tls.DOUBLE_TLS],
        "missing selected ALPN property | NO_APPLICATION_PROTOCOL": tls.ALPN_MISMATCH,
        "Hostname Verification Check failed": tls.NAME_MISMATCH,
        "unable to get local issuer certificate": tls.CERT_UNTRUSTED,
        "TSI_DATA_CORRUPTED": tls.CLIENT_CERT_REJECTED,
    })
