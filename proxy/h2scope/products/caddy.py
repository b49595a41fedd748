"""Caddy, with reverse_proxy."""

from h2scope.catalogue import Product
from h2scope.diagnosis.calls.goaways import dismisses
from h2scope.diagnosis.reaching import BACKEND_DOWN
from h2scope.diagnosis.settings import setting
from h2scope.diagnosis.signs import ends
from h2scope.state.observations import Failed


def _is_sending(call: Failed) -> bool:
    return not call.request.ended


def _may_be_dialing(call: Failed) -> bool:
    return call.link.listener.successes.latest < call.opened_at


_RESET = ends("rst_stream", code="INTERNAL_ERROR")

# fmt: off
PRODUCT = Product("Caddy", header="caddy",
    rows=[
        setting("caddy-read-body", "read_body", "age", "off",
            "Remove `read_body` from Caddy's `servers { timeouts }`. It counts the age of a stream whose request is "
            "open, however busy the stream is.", confirmed=True,
            ends=[ends("rst_stream", code="INTERNAL_ERROR", also=_is_sending),
                ends("http", http=[502], also=_is_sending)]),
        setting("caddy-write", "write timeout", "age", "off",
            "Remove `write` from Caddy's `servers { timeouts }`. It counts a stream's age, however busy the stream is.",
            ends=[_RESET], confirmed=True),
        setting("caddy-idle", "idle timeout", "connection-idle", "5m",
            "Raise `idle` in Caddy's `servers { timeouts }`. It closes only a connection with no open call, so keep "
            "the client's retries on.", ends=[ends("goaway")]),
        setting("caddy-read-timeout", "read_timeout", "response", "off",
            "Remove `read_timeout` from the transport of Caddy's reverse_proxy. It ends every call on a connection on "
            "which the server has been silent for that long.",
            ends=[_RESET, ends("end_stream"), ends("http", http=[504])], confirmed=True),
        setting("caddy-response-header-timeout", "response_header_timeout", "response", "off",
            "Raise `response_header_timeout` in the transport of Caddy's reverse_proxy, or find what makes the server "
            "slow.", ends=[ends("http", http=[504], also=lambda call: call.request.ended)], confirmed=True),
        setting("caddy-dial-timeout", "dial_timeout", "response", "3s",
            "Caddy cannot connect to the server. Check the address in reverse_proxy, and for a firewall that drops "
            "packets. Raising `dial_timeout` rarely helps.", parent=BACKEND_DOWN,
            ends=[ends("http", http=[502], also=_may_be_dialing)], confirmed=True),
        setting("caddy-max-size", "request_body max_size", "request-message", "off",
            "Send less at once, or raise `max_size` in Caddy's `request_body`.", ends=[ends("http", http=[413])],
            confirmed=True),
        setting("caddy-max-size-of-stream", "request_body max_size", "request-total", "off",
            "Remove `max_size` from Caddy's `request_body` for gRPC: it counts all the messages of a stream together.",
            ends=[_RESET], confirmed=True),
        setting("caddy-max-header-size", "max_header_size", "request-headers", "1MiB",
            "Shrink the metadata (often a token), or raise `max_header_size` in Caddy's `servers` options.",
            ends=[ends(http=[431]), dismisses("PROTOCOL_ERROR"), dismisses("COMPRESSION_ERROR")], confirmed=True),
        setting("caddy-unhealthy-request-count", "unhealthy_request_count", "open-calls", "off",
            "Raise or remove `unhealthy_request_count` in Caddy's reverse_proxy. Every open stream counts.",
            ends=[ends("http", http=[503])]),
    ],
    hints={
        "backend-tls": "Caddy: https:// or h2c:// in reverse_proxy",
        "enable-grpc": "Caddy: h2c in `protocols`, and reverse_proxy to h2c://",
        "h2-backend": "Caddy: reverse_proxy to h2c://",
        "header-buffer": "Caddy: max_header_size",
        "hop-timers": "Caddy: read_body, write and read_timeout",
        "max-request": "Caddy: request_body max_size",
        "reload-grace": "Caddy: grace_period",
    })
