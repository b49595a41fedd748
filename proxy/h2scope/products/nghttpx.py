"""nghttp2's proxy."""

from h2scope.catalogue import Product
from h2scope.diagnosis.settings import setting
from h2scope.wire import codes

# fmt: off
PRODUCT = Product("nghttpx", header="nghttpx",
    settings=lambda own: own.get(codes.MAX_CONCURRENT_STREAMS) == 100 and codes.ENABLE_CONNECT_PROTOCOL in own
        and codes.NO_RFC7540_PRIORITIES in own,
    rows=[
        setting("nghttpx-read-timeout", "--stream-read-timeout", "idle response request", "off",
            "Set nghttpx's --stream-read-timeout to 0 (a quiet client), or raise --backend-read-timeout (a quiet "
            "server)."),
    ])
