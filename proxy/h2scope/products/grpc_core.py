"""gRPC's C core, which is under grpcio and the libraries for C++, Ruby and PHP."""

from h2scope.catalogue import Product
from h2scope.diagnosis import health, symptoms, tls
from h2scope.diagnosis.calls import cuts, goaways, sizes
from h2scope.diagnosis.cause import Also
from h2scope.diagnosis.settings import setting
from h2scope.diagnosis.signs import ends, said
from h2scope.wire import codes
from h2scope.wire.clients import Library

_TRUE_BINARY_METADATA = 0xFE03

# fmt: off
PRODUCT = Product("gRPC C core", rank=10, settings=lambda own: _TRUE_BINARY_METADATA in own,
    library=Library("grpc-c/", "Received RST_STREAM with error code {number}",
        no_trailers_status=codes.UNKNOWN, retries_refused=False),
    rows=[
        setting("grpcio-max-workers", "max_workers", "workers", "",
            "Raise max_workers of the server's ThreadPoolExecutor: each call holds a thread until it ends, a stream "
            "too. In C++, raise the resource quota's threads. A lock that every handler takes does the same."),
        Also(sizes.HEADERS_TOO_LARGE, said("metadata size exceeds")),
        Also(sizes.REQUEST_TOO_LARGE, said("message…larger than max")),
        # Its server's last words when a hop has half-closed the connection toward it. One that only reports its own
        # backend's close does so at once, not after a silence.
        Also(cuts.LOST_WITH_CONNECTION,
            ends(also=lambda call: call.message == "Socket closed" and call.response_silence >= 0.9)),
    ],
    hints={
        "age-grace": "grpc.max_connection_age_grace_ms",
        "max-metadata": "grpc.max_metadata_size and grpc.absolute_max_metadata_size",
        "max-request": "grpc.max_receive_message_length",
        "max-send": "grpc.max_send_message_length",
        "metadata-default": "From 8KiB, gRPC's C core refuses at random.",
    },
    client_hints={
        "accept-metadata": "grpc.max_metadata_size and grpc.absolute_max_metadata_size",
        "authority": "grpc.default_authority",
        "idle-pings": "grpc.keepalive_permit_without_calls",
        "keepalive-time": "grpc.keepalive_time_ms",
        "max-response": "grpc.max_receive_message_length",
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
