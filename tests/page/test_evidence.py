"""What the live page and the report say of failures that repeat, across calls and connections."""

import re
import ssl

import pytest
from playwright.sync_api import expect

from h2scope.config.rules import parse_rules
from h2scope.wire import codes, frames
from tests.support import reports
from tests.support.page_traffic import PUT, RANGE, WATCH, Stage, address, headers
from tests.support.waiting import wait_until

HANDSHAKES = 31


def client_hello():
    sent = ssl.MemoryBIO()
    with pytest.raises(ssl.SSLWantReadError):
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).wrap_bio(ssl.MemoryBIO(), sent, server_hostname="etcd").do_handshake()
    return sent.read()


@pytest.fixture(scope="module")
def stage():
    """Watches are reset on connections 1 and 2, and a Range then fails on 2. Connection 3 is drained."""
    with Stage("--faults", "api") as stage:
        first, second, third = stage.connect(), stage.connect(), stage.connect()
        for ends in (first, first, second):
            ends.answer(watch := ends.call(WATCH))
            ends.reset(watch, codes.INTERNAL_ERROR)
            stage.proxy.wait_for("call", conn=1 if ends is first else 2, stream=watch)
        second.finish(second.call(RANGE), codes.UNAVAILABLE, "a `quoted` word")
        put = third.call(PUT)
        third.answer(put)
        trailers = headers(put, {"grpc-status": "14"}, end=True)
        third.upstream.sendall(frames.goaway(put, 0, b"") + trailers + frames.rst_stream(put, codes.NO_ERROR))
        stage.proxy.wait_for("rst_stream", conn=3)
        for _ in range(HANDSHAKES):
            client, upstream = stage.sockets()
            client.sendall(client_hello())
            upstream.recv(1 << 16)
            upstream.sendall(frames.settings({}))
            client.recv(1 << 16)
            client.close()
            assert upstream.recv(1) == b""
            upstream.close()
        wait_until(lambda: len(stage.proxy.events("connection_close")) == HANDSHAKES)
        stage.proxy.wait_for("finding", count=HANDSHAKES)
        wait_until(lambda: [one for one in stage.proxy.findings(count=3) if WATCH in one["summary"]])
        yield stage


@pytest.fixture(scope="module", params=["live", "report"])
def url(request, stage, tmp_path_factory):
    return address(request.param, stage, tmp_path_factory.mktemp("report"))


def test_a_finding_has_the_times_of_its_own_streams_and_leads_to_each(visit, url, stage):
    page = visit(url)
    card = page.locator(".finding", has=page.locator(".summary", has_text=WATCH))
    first, *_, last = (call["time"] for call in stage.proxy.events("call", method=WATCH))
    expect(card.locator(".when")).to_contain_text(f"3 times · {first[:10]} {first[11:23]}")
    expect(card.locator(".when")).to_contain_text(last[11:23])
    if card.get_attribute("open") is None:
        card.locator("summary").first.click()
    expect(card.locator(".pointer")).to_have_text(["#2/1", "#1/3", "#1/1"])
    rules = []
    for button, where in (("Show on the timeline", "1 of connection #2"), ("#1/3", "3 of connection #1")):
        card.get_by_role("button", name=button).click()
        expect(page.locator("#detail .origin")).to_contain_text(where)
        expect(page.locator("#detail h3")).to_have_text(WATCH)
        expect(page.locator(".reinject")).to_contain_text("--faults api")
        rules += parse_rules(page.locator(".reinject pre").inner_text().encode(), "copied").rules
    assert len({rule.name for rule in rules}) == 2
    assert page.evaluate(reports.CUT_OFF) == []


def test_frames_of_one_read_keep_their_order(visit, url):
    page = visit(url)
    page.get_by_label("Method").fill("put")
    page.locator(".row.stream").click()
    expect(page.locator("#detail .step b")).to_have_text(["HEADERS", "DATA"] * 2 + ["GOAWAY", "HEADERS", "RST_STREAM"])


def test_every_failed_handshake_is_a_failure(visit, url):
    page = visit(url)
    page.get_by_label("Failures only").check()
    expect(page.locator("#shown")).to_contain_text(f"{HANDSHAKES + 3} connections")
    page.locator(".row.connection").first.click()
    expect(page.locator("#detail .verdict")).to_have_text(re.compile(r"^tls-to-plaintext(?!.*routine)"))
