"""Caddy, with reverse_proxy."""

from h2scope.catalogue import Product
from h2scope.diagnosis.calls.goaways import dismisses
from h2scope.diagnosis.cause import Cause, rival
from h2scope.diagnosis.reaching import BACKEND_DOWN, NOT_GRPC
from h2scope.diagnosis.settings import setting
from h2scope.diagnosis.signs import ends
from h2scope.state.observations import Failed


def _is_sending(call: Failed) -> bool:
    return not call.request.ended


def _may_be_dialing(call: Failed) -> bool:
    return call.link.listener.successes.latest < call.opened_at


def _is_empty_answer(call: Failed) -> bool:
    """What Caddy passes on from a server has `via`, and what it makes itself has `server`."""
    return call.grpc and call.link.upstream.software == "Caddy" and not (call.content_type or call.response.bytes)


_RESET = ends("rst_stream", code="INTERNAL_ERROR")

# fmt: off
PRODUCT = Product("Caddy", header="caddy",
    rows=[
        setting("caddy-read-body", "read_body", "age", "off",
            "Remove `read_body` from Caddy's `servers { timeouts }`. It counts the age of a stream whose request is "
            "open, however busy the stream is.", confirmed=True,
            ends=[ends("rst_stream", code="INTERNAL_ERROR", also=_is_sending),
                ends("http", http=[502], also=_is_sending)]),
        setting("caddy-read-body-idle", "read_body_idle", "request", "1m",
            "Raise `read_body_idle` in Caddy's `servers { timeouts }`. It ends a stream whose request is open and "
            "silent, however busy the response is. Caddy 2.11.4 and older lack it.",
            ends=[ends("rst_stream", code="INTERNAL_ERROR", also=_is_sending)]),
        setting("caddy-write-idle", "write_idle", "other", "1m",
            "Have the client read its responses, or raise `write_idle` in Caddy's `servers { timeouts }`. Caddy 2.11.4 "
            "and older lack it."),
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
            "Shrink the metadata (often a token), or raise `max_header_size` in Caddy's `servers` options. After "
            "Caddy 2.11.4 the default is 16KiB.",
            ends=[ends(http=[431]), dismisses("PROTOCOL_ERROR"), dismisses("COMPRESSION_ERROR")], confirmed=True),
        setting("caddy-unhealthy-request-count", "unhealthy_request_count", "open-calls", "off",
            "Raise or remove `unhealthy_request_count` in Caddy's reverse_proxy. Every open stream counts.",
            ends=[ends("http", http=[503])]),
        setting("caddy-health-checks", "health checks", "other", "off",
            "Caddy answers 503 while it holds every server to be unhealthy. Its log says why. Check `health_uri`, "
            "`fail_duration` and `max_fails` in its reverse_proxy.", ends=[ends("http", http=[503])]),
        setting("caddy-max-response-header", "max_response_header", "response-headers", "10MiB",
            "Shorten the server's error text or trailers, or raise `max_response_header` in the transport of Caddy's "
            "reverse_proxy."),
        setting("caddy-grace-period", "grace_period", "other", "off",
            "When Caddy stops or reloads, it cuts the streams that are still open after `grace_period`. Raise or "
            "remove it, and have clients resume their streams.", ends=[ends("cut", after_goaway="")]),
        Cause("caddy-no-route", NOT_GRPC,
            "Give Caddy a site for the client's authority, and a reverse_proxy whose matcher fits this path.",
            when=ends(by="upstream", http=[200], product="Caddy", also=_is_empty_answer), key="200", confirmed=True,
            summary="{sender} answered {method} with an empty HTTP 200, as it does when no site or handler matches",
            evidence=["the client asked for {authority}"]),
        Cause("caddy-strict-sni-host", NOT_GRPC,
            "Make the TLS server name equal to the call's authority. Caddy insists on that with `strict_sni_host`.",
            when=ends("http", by="upstream", http=[421], product="Caddy"), key="421", confidence="possible",
            summary="{sender} answered {method} with {ending} instead of gRPC", rivals=[
                rival("caddy-strict-sni-host", "the TLS server name differs from the authority", "read Caddy's log"),
                rival(NOT_GRPC, "the server behind Caddy gave this answer", "make the call without Caddy")]),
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
