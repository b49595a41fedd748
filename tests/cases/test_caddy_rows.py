"""Caddy's rows, against the real program."""

from functools import partial

import pytest

from tests.support import gateway_cases as do
from tests.support.gateway_cases import check, left_open, told
from tests.support.gateways import Caddy

MAX_SIZE = {"site": "request_body {\n max_size 4KiB\n }"}


def timeout(name):
    return {"servers": f"timeouts {{\n {name} 1s\n }}"}


def transport(name):
    return {"transport": f"versions h2c\n {name} 1s"}


# fmt: off
CASES = {
    "read_body before the answer": (timeout("read_body"), [do.upload] * 2, told("caddy-read-body", "`read_body`")),
    "read_body of a busy stream": (timeout("read_body"), [do.busy_chat] * 2,
        left_open("caddy-read-body", "caddy-write", advice="`read_body`")),
    "write": (timeout("write"), [do.busy_response] * 2, told("caddy-write", "`write`")),
    "read_timeout": (transport("read_timeout"), [do.slow_answer],
        left_open("caddy-read-timeout", "caddy-response-header-timeout", advice="`read_timeout`")),
    "response_header_timeout": (transport("response_header_timeout"), [do.works, do.slow_answer],
        left_open("caddy-read-timeout", "caddy-response-header-timeout", advice="`response_header_timeout`")),
    "large request": (MAX_SIZE, [do.works, do.too_large], told("caddy-max-size", "`max_size`")),
    "long stream": (MAX_SIZE, [partial(do.busy_chat, size=200, gap=gap) for gap in (0.002, 0.03)],
        told("caddy-max-size-of-stream", "`max_size`")),
    "large headers": ({"servers": "max_header_size 2KiB"}, [do.works, do.with_metadata(9000)],
        told("caddy-max-header-size", "`max_header_size`")),
}
# fmt: on


@pytest.mark.parametrize("case", CASES)
def test_setting(start, service, case):
    options, traffic, expected = CASES[case]
    finding = check(start(Caddy(service.address, **options)), traffic, expected)
    assert finding.kind != "upstream-down"


def test_path_that_no_handler_matches(start, service):
    check(start(Caddy(f"/other {service.address}")), [do.refused], told("caddy-no-route", "matcher"))


def test_server_that_cannot_be_dialed_is_no_timer_on_streams(start):
    caddy = start(Caddy(start(do.full_backlog()), **transport("dial_timeout")))
    assert check(caddy, [do.refused] * 2, told("caddy-dial-timeout", "cannot connect")).kind == "upstream-down"
