"""nghttp2's proxy."""

from h2scope.catalogue import Product
from h2scope.diagnosis.calls import timeouts
from h2scope.diagnosis.cause import Cause
from h2scope.diagnosis.signs import ends
from h2scope.wire import codes

# fmt: off
PRODUCT = Product("nghttpx", header="nghttpx",
    settings=lambda own: own.get(codes.MAX_CONCURRENT_STREAMS) == 100 and codes.ENABLE_CONNECT_PROTOCOL in own
        and codes.NO_RFC7540_PRIORITIES in own,
    rows=[
        Cause("nghttpx-read-timeout", timeouts.STREAM_TIMEOUT,
            "Set nghttpx's --stream-read-timeout to 0 (a quiet client), or raise --backend-read-timeout (a quiet "
            "server).",
            when=ends(product="nghttpx")),
    ])
