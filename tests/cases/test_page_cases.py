"""The page and the report at full size, with real programs, and in Firefox."""

import json
import re
import socket
import ssl
import threading
from datetime import datetime

import grpc
import pytest
from playwright.sync_api import expect

from h2scope import events
from h2scope.config.rules import parse_rules
from h2scope.wire import codes
from tests.support import net, reports
from tests.support.chromium import browser, visit
from tests.support.cli import EXECUTABLE, RunningProxy
from tests.support.etcd_client import EtcdClient
from tests.support.firefox import Firefox
from tests.support.grpc_client import Client
from tests.support.hops import Nginx
from tests.support.logs import Log
from tests.support.page_traffic import RANGE, WATCH, Stage
from tests.support.process import Process
from tests.support.protobuf import encode
from tests.support.waiting import wait_until

__all__ = ["browser", "visit"]


@pytest.fixture(scope="module")
def firefox():
    with Firefox() as firefox:
        yield firefox


@pytest.mark.parametrize("events", [2000, 60_000, 300_000])
def test_a_steady_outage_is_counted_whole_and_drawn_flat(visit, firefox, tmp_path, events):
    url, account = reports.report_of([reports.outage(events).write(tmp_path / "log")], tmp_path)
    assert account["failed_calls"] > 0.99 * events
    assert (tmp_path / "report.html").stat().st_size < 8 << 20
    for page in (visit(url), firefox.visit(url)):
        steady = reports.assert_shows_the_outage(page, account)[2:-2]
        assert len(steady) > 40 and max(steady) < 1.15 * min(steady)


@pytest.mark.parametrize("name", reports.STORED)
def test_firefox_shows_the_account_of_each_stored_log(firefox, tmp_path, name):
    url, account = reports.report_of(reports.STORED[name], tmp_path)
    reports.assert_shows(firefox.visit(url), account)
    assert firefox.evaluate(reports.CUT_OFF) == []


def test_firefox_follows_a_finding_to_its_stream_and_sees_the_proxy_go_and_return(start, firefox):
    stage = start(Stage("--admin", net.free_address()))
    ends = stage.connect()
    ends.answer(watch := ends.call(WATCH))
    ends.call(RANGE, 30)
    ends.reset(watch, codes.INTERNAL_ERROR)
    firefox.visit(stage.url).wait_for(".pointers", "Show on the timeline")
    firefox.click(".pointers button")
    firefox.wait_for("#detail h3", WATCH)
    firefox.wait_for(".reinject pre", "rst_stream: {code: INTERNAL_ERROR}")
    assert firefox.texts("#shown") == ["1 connection · 31 streams"]
    stage.proxy.kill()
    firefox.wait_for("#state", "offline")
    stage.proxy.restart()
    firefox.wait_for("#state", "restarted")


def test_a_reset_made_behind_nginx_is_not_blamed_on_it(start, visit, run_proxy, service, tmp_path):
    inner = run_proxy("--upstream", service.address, "--faults", "api")
    back = run_proxy("--upstream", inner.address, "--log-calls", "--no-probe")
    front = run_proxy("--upstream", start(Nginx(back.address)).address, "--log-calls", "--no-probe")
    inner.arm({"match": {"method": "/test.Missing/*"}, "do": {"rst_stream": {"code": "INTERNAL_ERROR"}}})
    client = start(Client(front.address))
    for size in range(1, 9):
        with pytest.raises(grpc.RpcError):
            client.unary("/test.Missing/Call" if size > 4 else "/test.Other/Call", bytes(size * 10))
    for name, proxy in (("front.log", front), ("back.log", back)):
        proxy.stop()
        (tmp_path / name).write_text("".join(proxy.lines))
    url, account = reports.report_of([tmp_path / "front.log", tmp_path / "back.log"], tmp_path)
    page = visit(url)
    reports.assert_shows(page, account)
    expect(page.locator(".made-by", has_text="the hop only passed it on (certain)").first).to_be_attached()
    expect(page.locator(".finding .kind", has_text="hop-fault")).to_have_count(0)
    page.get_by_label("Seen by").select_option("back.log")
    assert set(page.locator(".row .place").all_inner_texts()) == {"back.log"}
    assert page.evaluate(reports.CUT_OFF) == []


def test_two_hundred_connections_of_watches_are_all_open_and_all_counted(start, visit):
    stage = start(Stage())
    for _ in range(200):
        ends = stage.connect()
        for _ in range(25):
            watch = ends.call("/etcdserverpb.Watch/Watch", message=encode({1: encode({1: b"key"})}))
            ends.answer(watch, encode({3: 1}))
    wait_until(lambda: len(stage.proxy.events("watch")) == 5000)
    page = visit(stage.url)
    expect(page.locator("#shown")).to_have_text("200 connections · 5,000 streams")
    with page.expect_response(lambda answer: "method=watch" in answer.url):
        page.get_by_label("Method").fill("watch")
    expect(page.locator("#shown")).to_have_text("200 connections · 5,000 streams")
    page.locator("#rows").press("End")
    expect(page.locator(".row.connection").last).to_contain_text("#200")
    expect(page.locator(".row.connection .outcome").last).to_have_text("open 25 calls")
    page.locator(".row.more", has_text="Show 25 more streams").last.click()
    expect(page.locator(".row.stream .method").first).to_have_text("Watch/Watch")
    expect(page.locator(".row.stream .outcome").first).to_contain_text("open")


def test_a_proxy_that_is_stopped_by_a_signal_is_not_shown_as_live(start, visit):
    stage = start(Stage())
    page = visit(stage.url)
    expect(page.locator("#state")).to_have_text("live")
    stage.proxy.pause()
    try:
        expect(page.locator("#banner")).to_contain_text("does not answer (timed out)")
        expect(page.locator("#state")).to_have_text("offline")
    finally:
        stage.proxy.resume()
    expect(page.locator("#state")).to_have_text("live")


def test_the_live_page_counts_a_flood_that_its_history_cannot_hold(start, visit):
    stage = start(Stage("--limit-history", "256KiB"))
    ends = stage.connect()
    for number in range(3000):
        ends.finish(ends.call(RANGE), codes.UNAVAILABLE, "no leader" if number in range(900, 905) else f"late {number}")
    page = visit(stage.url)
    expect(page.locator("#legend")).to_contain_text("3,000 failed calls")
    expect(page.locator(".row.connection .outcome")).to_contain_text("3,000 failed calls")
    expect(page.locator("#caveats")).to_contain_text("The timeline leaves out")
    page.locator(".row.stream", has=page.locator(".id", has_text="1809")).click()
    expect(page.locator("#detail .message")).to_have_text("no leader")


def test_the_live_page_tells_listeners_apart(start, visit, run_proxy, service, tmp_path):
    listeners = [{"name": name, "listen": "127.0.0.1:0", "upstream": service.address} for name in ("east", "west")]
    (tmp_path / "config.yaml").write_text(json.dumps({"listeners": listeners, "no_probe": True}))
    proxy = run_proxy("--config", tmp_path / "config.yaml")
    for name in ("east", "west", "west"):
        with pytest.raises(grpc.RpcError):
            start(Client(proxy.addresses[name])).unary("/test.Missing/Call", b"")
    page = visit(f"http://{proxy.admin}/")
    expect(page.locator(".row.stream .place")).to_have_text(["west", "west", "east"])
    page.get_by_label("Seen by").select_option("east")
    expect(page.locator("#legend")).to_contain_text("1 failed call")
    page.locator(".row.stream").click()
    expect(page.locator("#detail .origin")).to_contain_text("east")


def test_a_timer_of_nginx_leads_to_its_watches_at_their_own_times(start, visit, run_proxy, etcd):
    proxy = run_proxy("--upstream", start(Nginx(etcd.address, location="grpc_read_timeout 1s;")).address)
    for _ in range(2):
        client = start(EtcdClient(proxy.address))
        with pytest.raises(grpc.RpcError), client.watch("key") as watch:
            watch.changes()
        with pytest.raises(grpc.RpcError):
            client.get("")
    page = visit(f"http://{proxy.admin}/")
    card = page.locator(".finding", has=page.locator(".kind", has_text="stream-timeout"))
    expect(card.locator(".when")).to_contain_text("2 times")
    first, last = (reset["time"] for reset in proxy.events("call", ended="rst_stream", routine=False))
    expect(card.locator(".when")).to_contain_text(f"{first[11:23]} to {last[11:23]}")
    card.get_by_role("button", name="Show on the timeline").click()
    expect(page.locator("#detail h3")).to_have_text("/etcdserverpb.Watch/Watch")
    # nginx's second began before the proxy had read its last bytes, so it can look a little short.
    expect(page.locator(".reinject pre")).to_contain_text(re.compile(r"idle: (1|9\d\dms)"))


@pytest.mark.capture_differs("needs a probe: the port hangs up without a byte")
def test_handshakes_that_waited_for_a_probe_are_all_named(run_proxy, etcd):
    proxy = run_proxy("--upstream", etcd.address)
    for _ in range(31):
        with net.connect(proxy.address) as sock, pytest.raises(OSError):
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).wrap_socket(sock, server_hostname="etcd")
    [finding] = wait_until(lambda: [one for one in proxy.api("/api/findings")["findings"] if one["count"] == 31])
    assert sorted(one["conn"] for one in finding["occurrences"]) == list(range(1, 32))


def test_the_demos_dropped_stream_shows_its_goaway_before_its_end(start, visit):
    admin = net.free_address()
    start(Process([EXECUTABLE, "demo", "--serve", "--admin", admin]))
    wait_until(lambda: net.is_listening(admin))
    page = visit(f"http://{admin}/")
    page.get_by_label("Method").fill("alerts")
    page.get_by_label("Failures only").check()
    page.locator(".row.stream").first.click()
    expect(page.locator("#detail .step b")).to_contain_text(["GOAWAY", "HEADERS", "RST_STREAM"])


def test_in_a_flood_the_header_the_legend_and_the_row_agree(start, visit):
    stage = start(Stage())
    ends, done = stage.connect(), threading.Event()

    def flood():
        while not done.is_set():
            stream = ends.call(RANGE)
            ends.answer(stream)
            ends.finish(stream, codes.UNAVAILABLE, "db down")

    thread = threading.Thread(target=flood)
    thread.start()
    read = """() => ["#totals div:last-child dd", "#legend span:nth-child(2)", ".row.connection .outcome", "#caveats"]
        .map((selector) => document.querySelector(selector).textContent)"""
    try:
        stage.proxy.wait_for("call")
        page, header = visit(stage.url), "0"
        for _ in range(3):
            expect(page.locator("#totals div:last-child dd")).not_to_have_text(header, timeout=30_000)
            header, legend, row, caveats = page.evaluate(read)
            assert header == legend.split()[0] == row.split()[0]
            assert "outside this range" not in caveats
    finally:
        done.set()
        thread.join()


def test_only_time_in_which_it_asked_makes_it_behind(start, visit):
    page = visit(start(Stage()).url)
    ahead = 0

    def status(route):
        answer = route.fetch().json()
        route.fulfill(
            json=answer | {"time": events.timestamp(datetime.fromisoformat(answer["time"]).timestamp() + ahead)}
        )

    expect(page.locator("#state")).to_have_text("live")
    page.get_by_role("button", name="Pause").click()
    ahead = 60
    page.route("**/api/status", status)
    page.get_by_role("button", name="Resume").click()
    expect(page.locator("#state")).to_have_text("catching up")
    ahead = 120
    expect(page.locator("#state")).to_have_text("behind")
    expect(page.locator("#banner")).to_contain_text("The page lags behind the proxy")
    ahead = 0
    expect(page.locator("#state")).to_have_text("live")
    page.unroute_all(behavior="ignoreErrors")


def test_it_says_so_when_a_findings_stream_has_no_row(start, visit):
    stage = start(Stage())
    ends = stage.connect()
    ends.reset(ends.call(WATCH), codes.INTERNAL_ERROR)
    ends.call(RANGE, 13)
    stage.proxy.wait_for("finding")
    page = visit(stage.url)
    page.route("**/api/view*", lambda route: route.fulfill(json=route.fetch().json() | {"marks": []}))
    page.reload()
    page.get_by_role("button", name="Show on the timeline").click()
    expect(page.locator("#shown")).to_have_text("1 connection · 13 streams")
    expect(page.locator(".row.more")).to_have_count(0)
    expect(page.locator("#detail .banner")).to_contain_text("#1/1 has no row")
    expect(page.locator("#detail h3")).to_have_text("Connection #1")
    page.unroute_all(behavior="ignoreErrors")


def test_a_call_cut_under_a_client_that_stays_gets_its_rule(start, visit):
    stage = start(Stage())
    ends = stage.connect()
    ends.call(WATCH)
    ends.upstream.shutdown(socket.SHUT_WR)
    stage.proxy.wait_for("call")
    page = visit(stage.url)
    expect(page.locator(".row.connection .outcome")).to_have_text("1 failed call closed by upstream")
    page.locator(".row.stream").click()
    expect(page.locator(".reinject pre")).to_contain_text("close: {how: fin}")
    expect(page.locator(".reinject pre")).to_contain_text(WATCH)


def test_a_dead_upstream_is_counted_and_its_rule_spares_the_other_listener(start, visit, tmp_path):
    down, other = net.free_address(), net.free_address()
    listeners = [
        {"name": name, "listen": listen, "upstream": net.free_address()}
        for name, listen in (("down", down), ("other", other))
    ]
    (tmp_path / "config.yaml").write_text(json.dumps({"version": 1, "listeners": listeners}))
    proxy = start(RunningProxy("--config", tmp_path / "config.yaml", "--no-probe"))
    start(net.connect(down))
    proxy.wait_for("connection_close")
    page = visit(f"http://{proxy.admin}/")
    expect(page.locator("#totals div").last).to_have_text("failed connections1")
    page.locator(".row.connection").click()
    (rule,) = parse_rules(page.locator(".reinject pre").inner_text().encode(), "copied").rules
    assert rule.match.listener == ["down"]


def test_thinned_calls_are_on_their_connections_row_and_follow_the_filters(visit, tmp_path):
    log = Log()
    log.opened(1)
    for number in range(9000):
        log.call(20 + number / 1000, 20 + number / 1000, RANGE, status="UNAVAILABLE")
    log.call(1, 1.5, WATCH, status="DATA_LOSS")
    log.closed(30, "upstream", age_s=29)
    page = visit(reports.report_of([log.write(tmp_path / "log")], tmp_path)[0])
    thinned, connection = page.locator(".row.thinned"), page.locator(".row.connection")
    expect(connection.locator(".outcome")).to_have_text("closed: FIN upstream · 9,001 failed calls")
    expect(connection.locator(".bar.thin")).to_be_visible()
    assert page.evaluate(reports.CUT_OFF) == []
    held = page.evaluate("JSON.parse(data.textContent).marks.filter(({ event }) => event.event === 'call').length")
    page.get_by_label("Code").select_option("UNAVAILABLE")
    expect(thinned).to_have_text(f"{9001 - held:,} more failed callsthinned out, over the whole connection")
    for narrow in (
        lambda: page.get_by_label("Code").select_option("DATA_LOSS"),
        lambda: page.get_by_label("Method").fill("watch"),
        lambda: page.get_by_label("Sender").select_option("client"),
    ):
        page.get_by_role("button", name="Clear filters").click()
        expect(page.locator(".bar.thin")).to_have_count(2)
        narrow()
        expect(page.locator(".bar.thin")).to_have_count(0)

    page.get_by_role("button", name="Clear filters").click()
    connection.click()
    for _ in range(6):
        page.keyboard.press("+")
    expect(connection).to_be_visible()
    expect(thinned).to_have_count(0)
