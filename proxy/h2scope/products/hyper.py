"""Rust's hyper, and the h2 crate beneath it. tonic and Linkerd's proxy are built on them."""

from collections.abc import Mapping

from h2scope.catalogue import Product
from h2scope.diagnosis.calls import goaways
from h2scope.diagnosis.calls.goaways import dismisses
from h2scope.diagnosis.settings import setting
from h2scope.diagnosis.signs import ends
from h2scope.wire import codes

_ALWAYS = [codes.INITIAL_WINDOW_SIZE, codes.MAX_FRAME_SIZE, codes.MAX_HEADER_LIST_SIZE]


def _opens_like_hyper(settings: Mapping[int, int]) -> bool:
    return list(settings) in (_ALWAYS, [codes.MAX_CONCURRENT_STREAMS, *_ALWAYS])


# fmt: off
PRODUCT = Product("hyper", rank=15, resembles=_opens_like_hyper,
    rows=[
        setting("hyper-pending-resets", "max_pending_accept_reset_streams", "resets", "20",
            "The client cancelled calls before the server had taken them up. Cancel less often, or raise hyper's "
            "max_pending_accept_reset_streams.", says=[dismisses("ENHANCE_YOUR_CALM", "too_many_resets")]),
        setting("hyper-local-resets", "max_local_error_reset_streams", "resets", "1024",
            "The server has reset that many streams of this connection for errors in their frames. Find those errors, "
            "or raise hyper's max_local_error_reset_streams.",
            says=[dismisses("ENHANCE_YOUR_CALM", "too_many_internal_resets")]),
        setting("hyper-max-header-list-size", "max_header_list_size", "request-headers", "16KiB",
            "Shrink the metadata (often a token), or raise hyper's max_header_list_size.", ends=[ends(http=[431])],
            says=[dismisses("ENHANCE_YOUR_CALM", "header_list_way_too_large", "too_many_continuations")]),
        setting("hyper-small-frames", "data_frame_budget", "other", "about 100 frames",
            "The server holds too many tiny DATA frames that it has not read yet. Send fewer and larger messages, or "
            "find what keeps the server from reading. Only the h2 crate's own builder can raise data_frame_budget.",
            parent=goaways.CONNECTION_CUT,
            says=[dismisses("ENHANCE_YOUR_CALM", "too_many_data_frames")]),
        setting("hyper-max-concurrent-streams", "max_concurrent_streams", "streams", "200",
            "Raise hyper's max_concurrent_streams, or spread long streams over more connections.",
            ends=[ends("rst_stream", code="REFUSED_STREAM")]),
        setting("hyper-keep-alive-timeout", "keep_alive_timeout", "ping-answer", "20s",
            "Raise hyper's keep_alive_timeout, or find what keeps the client from answering PINGs. It runs only where "
            "keep_alive_interval is set.", ends=[ends("cut", after_goaway="")]),
    ],
    prints={"too_many_internal_resets": goaways.CONNECTION_CUT},
    hints={"reset-budget": "hyper: max_pending_accept_reset_streams"})
