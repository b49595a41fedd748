"""grpc-js, for Node."""

from h2scope.catalogue import Product
from h2scope.diagnosis import symptoms, tls
from h2scope.diagnosis.calls import cuts, failing, goaways, keepalives, sizes
from h2scope.diagnosis.cause import Also, Cause, rival
from h2scope.diagnosis.rows import Row
from h2scope.diagnosis.settings import setting
from h2scope.diagnosis.signs import ends, said
from h2scope.state.observations import Failed
from h2scope.wire import codes
from h2scope.wire.clients import Library

_MOST_HEADERS = 128


def _has_many_headers(call: Failed) -> bool:
    return len(call.header_names) > _MOST_HEADERS


def _has_few_headers(call: Failed) -> bool:
    return not _has_many_headers(call) and call.request.header_bytes < 1 << 16


def _may_be_node(call: Failed) -> bool:
    return "grpc-js" in call.link.makers.suspects and not call.system


def _is_in_its_words(call: Failed) -> bool:
    """The C core puts `SERVER:` before the same words. Its older releases do not, but list their codecs otherwise."""
    return call.message.startswith(("Received", "Sent")) and call.accepts != "identity, deflate, gzip"


# fmt: off
_SERVER: list[Row] = [
    setting("grpc-js-max-receive-message-length", "grpc.max_receive_message_length", "request-message", "4MiB",
        "Send less at once, or raise grpc.max_receive_message_length in the options of new grpc.Server.",
        says=[sizes.would_not_read("Received message that decompresses to a size larger than"),
            sizes.would_not_read("Received message larger than max", also=_is_in_its_words)],
        confidence="certain", confirmed=True),
    setting("grpc-js-max-send-message-length", "grpc.max_send_message_length", "response-message", "no limit",
        "Read in pages, or raise grpc.max_send_message_length in the options of new grpc.Server.",
        says=[ends(saying=["Sent message larger than max"], also=_is_in_its_words)], confidence="certain",
        confirmed=True),
    setting("grpc-js-max-session-memory", "grpc-node.max_session_memory", "other", "no limit; once 10MB",
        "Raise grpc-node.max_session_memory, which is in megabytes, in the options of new grpc.Server. It counts all "
        "that one connection has yet to send.", parent=failing.CALM, confirmed=True,
        says=[ends("rst_stream", by="upstream", code="ENHANCE_YOUR_CALM", also=_has_few_headers)]),
    setting("grpc-js-max-header-list-pairs", "limit on the number of headers", "other", "128 headers",
        "Send fewer entries of metadata. The limit is Node's maxHeaderListPairs, for which grpc-js has no option.",
        says=[ends("rst_stream", by="upstream", code="ENHANCE_YOUR_CALM", also=_has_many_headers)],
        check="make the call with fewer entries of metadata", parent=sizes.METADATA_TOO_LARGE, confirmed=True),
    setting("grpc-js-max-header-list-size", "limit on the size of headers", "request-headers", "64KiB",
        "Shrink the metadata, or move it into the message. The limit is Node's, and grpc-js has no option for it.",
        ends=[ends("rst_stream", code="ENHANCE_YOUR_CALM"), goaways.dismisses("COMPRESSION_ERROR")],
        check="make the call with less metadata"),
    setting("grpc-js-max-concurrent-streams", "grpc.max_concurrent_streams", "streams", "no limit",
        "Raise grpc.max_concurrent_streams in the options of new grpc.Server, or spread long streams over more "
        "connections.", ends=[ends("rst_stream", code="REFUSED_STREAM")]),
    setting("grpc-js-keepalive-timeout", "grpc.keepalive_timeout_ms", "ping-answer", "20s",
        f"{keepalives.CLIENT_PAUSED} grpc.keepalive_timeout_ms in the options of new grpc.Server.",
        ends=[keepalives.gives_up()], confirmed=True),
    setting("grpc-js-max-connection-age", "grpc.max_connection_age_ms", "connection-age", "off",
        "Raise or remove grpc.max_connection_age_grace_ms, or grpc.max_connection_age_ms, in the options of new "
        "grpc.Server. Or have clients resume their streams.", ends=[ends(after_goaway="max_age")],
        parent=cuts.RECYCLED, confirmed=True),
    setting("grpc-js-max-connection-idle", "grpc.max_connection_idle_ms", "connection-idle", "off",
        "It ends only connections without calls. Keep the client's retries on, or raise grpc.max_connection_idle_ms "
        "in the options of new grpc.Server.", ends=[ends("goaway")]),
    Also(failing.UNIMPLEMENTED, ends(status=["UNIMPLEMENTED"], saying=["The server does not implement the method"])),
    # Until a call has been answered, its SETTINGS are all that speaks for grpc-js.
    Cause("node-refuses-streams", failing.RESET, "This is a limit of the sender's, not bandwidth.",
        when=ends(by="upstream", code="ENHANCE_YOUR_CALM", also=_may_be_node),
        rivals=[
            rival("node-refuses-streams", "it is a Node server whose connection is out of memory",
                "raise grpc-node.max_session_memory if it is grpc-js"),
            rival(failing.CALM, "it is another limit", "read the sender's log at this time")]),
    Cause("grpc-js-handler-throws", failing.FAILING_CALLS,
        "Correct the handler, or have it catch the error and pass a status to its callback.", severity="warning",
        when=said("Server method handler threw error"), means="the handler threw an error", confirmed=True),
    Cause("grpc-js-unreadable-request", failing.FAILING_CALLS,
        "Load the same .proto on both sides, and send this method's own request type.", confirmed=True,
        when=said("Error deserializing request"), means="the server cannot decode the request"),
    Cause("grpc-js-unwritable-response", failing.FAILING_CALLS,
        "Have the handler give an object of this method's response type, with fields of the right types.",
        when=said("Error serializing response"), means="the server cannot encode what its handler gave",
        confirmed=True),
    Cause("grpc-js-not-one-request", failing.UNIMPLEMENTED,
        "Load the same .proto on both sides: they disagree on whether this method streams its requests.",
        when=said("Received no request message for", "Received a second request message for"), severity="warning",
        means="the method is there, but takes exactly one request message", confirmed=True),
    # It gives the whole path of a method that it has never heard of.
    Cause("grpc-js-method-not-written", failing.UNIMPLEMENTED,
        "Give the object that is passed to addService a function of this method's name.", severity="warning",
        when=ends(saying=["The server does not implement the method"], also=lambda call: "/" not in call.message),
        means="the method is declared there, but has no handler", confirmed=True),
]
_CLIENT = [
    setting("grpc-js-client-max-receive-message-length", "grpc.max_receive_message_length", "response-message", "4MiB",
        "Read in pages ({page-size}), or raise grpc.max_receive_message_length in the client's options.",
        ends=[sizes.DECLINES], in_client=True, confirmed=True),
    setting("grpc-js-client-max-session-memory", "grpc-node.max_session_memory", "other", "no limit; once 10MB",
        "Raise grpc-node.max_session_memory, which is in megabytes, in the client's options.", parent=failing.CALM,
        says=[ends("rst_stream", by="client", code="ENHANCE_YOUR_CALM",
            also=lambda call: call.response.header_bytes < sizes.LARGE_HEADERS)], in_client=True),
    setting("grpc-js-client-keepalive-timeout", "grpc.keepalive_timeout_ms", "ping-answer", "20s",
        f"{keepalives.SERVER_PAUSED} grpc.keepalive_timeout_ms in the client's options.", ends=[keepalives.gives_up()],
        in_client=True, confirmed=True),
    setting("grpc-js-idle-timeout", "grpc.client_idle_timeout_ms", "connection-idle", "30m",
        "The client closes a connection without calls, and dials again for the next. Raise "
        "grpc.client_idle_timeout_ms to keep it.", in_client=True),
]
# Any Node server sends these SETTINGS, and so does an old grpc-go.
PRODUCT = Product("grpc-js", resembles=lambda own: own.keys() <= {codes.MAX_CONCURRENT_STREAMS},
    accepts="identity,deflate,gzip", rows=[*_SERVER, *_CLIENT],
    library=Library("grpc-node-js", "Received RST_STREAM with code {number}", error_goaway_fails="all", reset_texts={
        codes.REFUSED_STREAM: "Stream refused by server",
        codes.CANCEL: "Call cancelled",
        codes.ENHANCE_YOUR_CALM: "Bandwidth exhausted or memory limit exceeded",
        codes.INADEQUATE_SECURITY: "Protocol not secure enough",
    }),
    hints={
        "max-streams": "grpc.max_concurrent_streams",
        "memory-cap": "On a Node server raise grpc-node.max_session_memory.",
        "reload-grace": "grpc-js: tryShutdown before forceShutdown",
    },
    client_hints={
        "authority": "grpc.default_authority",
        "goaway-as-reset": "grpc-js reports such a GOAWAY as `Received RST_STREAM`.",
        "idle-pings": "grpc.keepalive_permit_without_calls",
        "keepalive-time": "grpc.keepalive_time_ms",
    },
    prints={
        "Connection dropped": symptoms.CLOSED,
        "Received HTTP status code | Protocol error": symptoms.WEB_ANSWER,
        "Call ended without gRPC status": symptoms.NO_TRAILERS,
        "disconnected before secure TLS connection was established": [tls.TLS_TO_PLAINTEXT, tls.DOUBLE_TLS],
        "ERR_TLS_CERT_ALTNAME_INVALID": tls.NAME_MISMATCH,
        "unable to verify the first certificate": tls.CERT_UNTRUSTED,
        "SSL alert number 42": tls.CLIENT_CERT_REJECTED,
    })
