"""What only the live page does."""

import re

import grpc
import pytest
from playwright.sync_api import expect

from h2scope.diagnosis.facts import PROBE_AGENT
from h2scope.wire import codes
from tests.support import etcd_client, net
from tests.support.etcd_client import EtcdClient
from tests.support.page_traffic import PUT, RANGE, WATCH, Stage, headers
from tests.support.waiting import wait_until


def test_it_follows_the_traffic_unless_paused(start, visit):
    stage = start(Stage())
    page = visit(stage.url)
    expect(page.locator("#findings")).to_contain_text(f"No traffic yet. Point a client at {stage.proxy.address}")
    ends = stage.connect()
    stream = ends.call(WATCH)
    page.locator(".row.stream", has_text="no answer").click()
    expect(page.locator("#detail .step b")).to_have_text(["HEADERS", "DATA"])
    ends.answer(stream)
    expect(page.locator("#detail .step b")).to_have_text(["HEADERS", "DATA", "HEADERS", "DATA"])

    page.get_by_role("button", name="Pause").click()
    ends.reset(stream, codes.INTERNAL_ERROR)
    stage.proxy.wait_for("call")
    page.wait_for_timeout(1500)
    expect(page.locator(".row .mark.reset")).to_have_count(0)
    page.get_by_role("button", name="Resume").click()
    expect(page.locator("#detail .verdict")).to_contain_text("RST_STREAM INTERNAL_ERROR from upstream")


def test_it_keeps_its_picture_when_the_proxy_goes_and_starts_afresh_when_it_returns(start, visit):
    stage = start(Stage("--admin", net.free_address()))
    stage.play_incident()
    page = visit(stage.url)
    expect(page.locator(".row.stream")).to_have_count(4)
    page.set_viewport_size({"width": 1280, "height": 500})
    page.locator("#legend").scroll_into_view_if_needed()
    stage.proxy.kill()
    expect(page.locator("#banner")).to_contain_text("does not answer")
    expect(page.locator("#banner")).to_be_in_viewport()
    expect(page.locator(".row.stream", has_text="Range").locator(".outcome")).to_contain_text("was open")
    page.evaluate("getSelection().selectAllChildren(document.querySelector('.summary'))")
    expect(page.locator(".row.stream")).to_have_count(4)
    stage.proxy.restart()
    expect(page.locator("#findings")).to_contain_text("No traffic yet")
    expect(page.locator(".row.stream")).to_have_count(0)
    expect(page.locator("#state")).to_have_text("live, restarted")
    expect(page.locator("#banner")).to_contain_text("The proxy restarted at")


def test_another_proxys_probe_raises_no_finding(start):
    stage = start(Stage())
    ends = stage.connect()
    for stream, agent in ((1, PROBE_AGENT), (3, "grpc-go/1.60.0")):
        fields = {":method": "POST", ":scheme": "http", ":path": PUT, "content-type": "application/grpc"}
        ends.send(headers(stream, fields | {"user-agent": agent}, end=True))
        ends.answer(stream)
        ends.finish(stream, codes.UNIMPLEMENTED)
        stage.proxy.wait_for("call", stream=stream)
    finding = stage.proxy.wait_for("finding", kind="failing-calls")
    assert (finding["stream"], finding["count"]) == (3, 1)
    assert stage.proxy.api("/api/view")["all_failed_calls"] == 1


def test_a_card_is_updated_around_the_text_that_is_selected(start, visit):
    stage = start(Stage())
    ends = stage.connect()
    ends.reset(ends.call(WATCH), codes.INTERNAL_ERROR)
    page = visit(stage.url)
    page.locator(".finding .kind").evaluate("(node) => getSelection().selectAllChildren(node)")
    ends.reset(ends.call(WATCH), codes.INTERNAL_ERROR)
    expect(page.locator(".finding .when")).to_contain_text("2 times")
    assert page.evaluate("String(getSelection())") == "failing-calls"


def test_a_paused_page_says_that_another_filter_lacks_open_streams(start, visit):
    stage = start(Stage())
    ends = stage.connect()
    ends.call(WATCH, 3), ends.call(RANGE)
    page = visit(stage.url)
    expect(page.locator("#shown")).to_have_text("1 connection · 4 streams")
    page.get_by_role("button", name="Pause").click()
    expect(page.locator("#banner")).to_contain_text("Updates are held")
    page.get_by_label("Method").fill("watch")
    expect(page.locator("#shown")).to_have_text("1 connection · 3 streams")
    expect(page.locator("#caveats")).to_contain_text("listed for the earlier method filter")


def test_the_rules_table_keeps_still_and_counts_no_spent_rule_as_armed(start, visit):
    stage = start(Stage("--faults", "api"))
    stage.proxy.arm(
        *({"name": one[-3:], "match": {"method": one}, "times": 1, "do": "rst_stream"} for one in (PUT, RANGE))
    )
    page = visit(stage.url)
    summary = page.locator(".armed summary")
    summary.hover()
    page.mouse.down()
    stage.connect().client.sendall(headers(1, {":path": PUT, ":method": "POST", "content-type": "application/grpc"}))
    expect(summary).to_contain_text("1 rule armed · 1 spent")
    summary.hover()
    page.mouse.up()
    expect(page.locator(".armed table")).to_be_visible()
    expect(page.locator(".armed table")).to_have_css("table-layout", "fixed")


def test_traffic_that_cannot_be_inspected_is_not_shown_as_healthy(start, visit):
    stage = start(Stage())
    client, _ = stage.sockets()
    client.sendall(b"\xfe some other protocol")
    page = visit(stage.url)
    expect(page.locator(".row.connection")).to_contain_text("not inspected")
    expect(page.locator("#totals")).to_contain_text("not inspected")
    expect(page.locator(".calm.good")).to_have_count(0)


def test_the_token_is_asked_for_or_taken_from_the_address(start, visit):
    stage = start(Stage(env={"H2SCOPE_ADMIN_TOKEN": "a+b/c="}))
    page = visit(stage.url)
    expect(page.get_by_label("Token")).to_be_focused()
    page.keyboard.type("wrong\n")
    expect(page.locator("#token-error")).to_contain_text("not this proxy's token")
    expect(page.locator("main")).to_be_hidden()
    page.keyboard.type("a+b/c=\n")
    expect(page.locator("main")).to_be_visible()
    page.reload()
    expect(page.locator("main")).to_be_visible()

    linked = visit(f"{stage.url}#token=a+b/c=")
    expect(linked.locator("main")).to_be_visible()
    assert linked.url == stage.url


def test_a_page_on_another_origin_can_neither_read_nor_arm(start, browser):
    stage = start(Stage("--faults", "api"))
    page = start(browser.new_context()).new_page()
    page.goto(f"{stage.url.replace('127.0.0.1', 'localhost')}healthz")
    attempts = """async (url) => {
        const post = { method: "POST", mode: "no-cors", body: "rules: [{do: end_stream}]" };
        const [read] = await Promise.allSettled([fetch(url), fetch(url, post)]);
        return read.status;
    }"""
    assert page.evaluate(attempts, f"{stage.url}api/rules") == "rejected"
    assert stage.proxy.api("/api/rules")["rules"] == []
    assert page.evaluate(attempts, "/api/rules") == "fulfilled"
    assert len(stage.proxy.api("/api/rules")["rules"]) == 1


def test_a_quiet_stream_on_a_busy_connection_still_shows_its_silence(start, visit):
    stage = start(Stage())
    ends = stage.connect()
    quiet = ends.call(WATCH)
    ends.answer(quiet)
    wait_until(lambda: stage.proxy.api(f"/api/connections/1/streams/{quiet}")["response"]["messages"])
    ends.call(RANGE, 64)
    wait_until(lambda: stage.proxy.api(f"/api/connections/1/streams/{quiet}")["response"]["silence_s"] > 1)
    ends.reset(quiet, codes.INTERNAL_ERROR)
    page = visit(stage.url)
    page.locator(".row.stream", has_text="INTERNAL_ERROR").click()
    lines = ["earlier frames are not kept", "last frame", "last frame", "of silence", "RST_STREAM INTERNAL_ERROR"]
    expect(page.locator("#detail .sequence li")).to_contain_text(lines)


def test_ten_thousand_open_streams_can_all_be_reached(start, visit):
    stage = start(Stage())
    ends = stage.connect()
    ends.call(WATCH, 5000)
    needle, failing = ends.call(RANGE), ends.call(PUT)
    last = ends.call(WATCH, 4999)
    ends.reset(failing, codes.INTERNAL_ERROR)
    page = visit(stage.url)
    expect(page.locator(".row.stream", has_text="INTERNAL_ERROR")).to_be_visible()
    expect(page.locator("#shown")).to_contain_text("10,001 streams")

    page.get_by_label("Method").fill("range")
    expect(page.locator(".row.stream .id")).to_have_text([str(needle)])
    page.get_by_role("button", name="Clear filters").click()
    page.locator(".row.more", has_text="Show 9,989 more streams").click()
    expect(page.locator("#sheet")).to_have_css("height", re.compile(r"^28\d{4}px"))
    page.keyboard.press("End")
    expect(page.locator("#detail")).to_contain_text(f"Stream {last} of")
    expect(page.locator(".row[aria-selected=true]")).to_be_visible()
    assert page.locator("#rows *").count() < 1000


def test_renewals_leader_changes_and_faults_of_real_etcd_are_marked(start, visit, run_proxy, etcd_cluster):
    leader, follower = etcd_cluster.leader(), etcd_cluster.followers()[0]
    proxy = run_proxy("--upstream", follower.address, "--faults", "api")
    client = start(EtcdClient(proxy.address))
    assert start(client.keep_alive()).renew(client.grant(60)) == 60
    leader.ctl("move-leader", f"{follower.status()['header']['member_id']:x}")
    client.put("k", "v")
    proxy.arm({"name": "drill", "match": {"method": etcd_client.RANGE}, "do": {"rst_stream": {"code": "CANCEL"}}})
    with pytest.raises(grpc.RpcError):
        client.get("k")

    page = visit(f"http://{proxy.admin}/")
    expect(page.locator(".row.stream", has_text="LeaseKeepAlive").locator(".mark.renewal")).to_have_count(1)
    expect(page.locator(".row.lane .mark.leader").last).to_have_attribute("title", re.compile(r"term \d+ · was \d+"))
    expect(page.locator(".election").first).to_be_attached()
    reset = page.locator(".row.stream", has_text="KV/Range")
    expect(reset.locator(".mark.fault")).to_have_count(1)
    reset.click()
    expect(page.locator("#detail .step.injected").first).to_have_attribute("data-from", "proxy")
    expect(page.locator("#detail .step").first).to_have_attribute("data-to", "proxy")
    expect(page.locator("#rules")).to_contain_text("1 rule armed")
    expect(page.locator("#rules")).to_contain_text("fired 1 time · drill")
