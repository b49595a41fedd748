"""grpc-java."""

from h2scope.catalogue import Product
from h2scope.diagnosis import symptoms
from h2scope.diagnosis.calls import capacity, goaways, sizes
from h2scope.diagnosis.cause import Also
from h2scope.diagnosis.signs import said
from h2scope.wire import codes
from h2scope.wire.clients import Library

# fmt: off
PRODUCT = Product("grpc-java",
    library=Library("grpc-java", "RST_STREAM closed stream. HTTP/2 error code: {name}", error_goaway_fails="refused",
        reset_statuses={codes.NO_ERROR: codes.UNAVAILABLE,
        codes.ERROR_NAMES.index("HTTP_1_1_REQUIRED"): codes.UNKNOWN}),
    rows=[
        Also(sizes.HEADERS_TOO_LARGE, said("header size exceeded")),
        Also(sizes.REQUEST_TOO_LARGE, said("exceeds maximum size")),
    ],
    hints={"reset-budget": "grpc-java: maxRstFramesPerWindow"},
    prints={
        "Network closed for unknown reason": symptoms.CLOSED,
        "Maximum number of RST frames reached": goaways.CONNECTION_CUT,
        "Stream IDs have been exhausted": capacity.STREAM_LIMIT,
    })
