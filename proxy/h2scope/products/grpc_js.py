"""grpc-js, for Node."""

from h2scope.catalogue import Product
from h2scope.diagnosis import symptoms, tls
from h2scope.wire import codes
from h2scope.wire.clients import Library

# fmt: off
PRODUCT = Product("grpc-js",
    library=Library("grpc-node-js", "Received RST_STREAM with code {number}", error_goaway_fails="all", reset_texts={
        codes.REFUSED_STREAM: "Stream refused by server",
        codes.CANCEL: "Call cancelled",
        codes.ENHANCE_YOUR_CALM: "Bandwidth exhausted or memory limit exceeded",
        codes.INADEQUATE_SECURITY: "Protocol not secure enough",
    }),
    hints={"memory-cap": "On a Node server raise grpc-node.max_session_memory."},
    client_hints={"goaway-as-reset": "grpc-js reports such a GOAWAY as `Received RST_STREAM`."},
    prints={
        "Connection dropped": symptoms.CLOSED,
        "Received HTTP status code | Protocol error": symptoms.WEB_ANSWER,
        "Call ended without gRPC status": symptoms.NO_TRAILERS,
        "disconnected before secure TLS connection was established": [tls.TLS_TO_PLAINTEXT, tls.DOUBLE_TLS],
        "ERR_TLS_CERT_ALTNAME_INVALID": tls.NAME_MISMATCH,
        "unable to verify the first certificate": tls.CERT_UNTRUSTED,
        "SSL alert number 42": tls.CLIENT_CERT_REJECTED,
    })
