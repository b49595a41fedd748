"""grpc-go."""

from h2scope.catalogue import Product
from h2scope.diagnosis import reaching, symptoms, tls
from h2scope.diagnosis.calls import goaways, sizes
from h2scope.diagnosis.cause import Also
from h2scope.diagnosis.signs import said
from h2scope.wire import codes
from h2scope.wire.clients import Library

# fmt: off
PRODUCT = Product("grpc-go",
    library=Library("grpc-go", "stream terminated by RST_STREAM with error code: {name}",
        reset_statuses={codes.FLOW_CONTROL_ERROR: codes.RESOURCE_EXHAUSTED}, unknown_reset_status=codes.UNKNOWN),
    rows=[Also(sizes.HEADERS_TOO_LARGE, said("header list size"))],
    hints={
        "add-codec": "grpc-go: import google.golang.org/grpc/encoding/gzip",
        "age-grace": "MaxConnectionAgeGrace",
        "max-send": "MaxSendMsgSize",
    },
    client_hints={
        "idle-pings": "PermitWithoutStream",
        "keepalive-time": "grpc-go: Time in keepalive.ClientParameters, which etcd's client calls DialKeepAliveTime",
        "max-response": "MaxCallRecvMsgSize",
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
