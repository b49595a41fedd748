"""What only a report does."""

import pytest
from playwright.sync_api import expect

from h2scope import events
from h2scope.config.rules import parse_rules
from h2scope.diagnosis.facts import PROBE_AGENT
from h2scope.wire import codes, frames
from tests.support import recordings, reports
from tests.support.cli import h2scope
from tests.support.logs import RANGE, WATCH, Log
from tests.support.page_traffic import HOSTILE, HOSTILE_AS_SHOWN
from tests.support.pcap import ACK, FIN, Tcp, pcap, segments


@pytest.fixture
def report(visit, tmp_path):
    """Of some `Log`s or files. The page has the `account` that `explain --json` gives."""

    def report(*logs, **options):
        paths = [log.write(tmp_path / f"{n}.log") if isinstance(log, Log) else log for n, log in enumerate(logs)]
        url, account = reports.report_of(paths, tmp_path)
        page = visit(url, **options)
        page.account = account
        return page

    return report


@pytest.mark.parametrize("name", reports.STORED)
def test_it_shows_the_account_of_each_stored_log(report, name):
    page = report(*reports.STORED[name])
    reports.assert_shows(page, page.account)
    expect(page.locator(".finding .advice").first).to_be_in_viewport()
    assert page.evaluate(reports.CUT_OFF) == []


def test_it_shows_the_account_of_captures_on_both_sides_of_a_hop(report, tmp_path):
    for side, port in (("front", 12379), ("back", 2379)):
        (tmp_path / side).write_bytes(pcap(segments(recordings.load(f"mesh/defect-{side}").steps, port)))
    page = report(tmp_path / "front", tmp_path / "back")
    assert reports.assert_shows(page, page.account)[".path"]


def test_the_first_card_says_that_a_reset_was_made_behind_the_hop(report):
    front, back = Log("front", log_calls=True), Log("back", log_calls=True)
    for log, lag in ((front, 0), (back, 0.001)):
        for number in range(1, 5):
            log.call(number + lag, number + 0.1 * number - lag, RANGE, sizes=(10 * number, 7))
        reset = log.reset(6 + lag, 7 - lag)
    front.finding(7, "timer", "stream-timeout", summary="nginx ended it.", stream=reset.stream).conn = 1
    page = report(front, back)
    reports.assert_shows(page, page.account)
    made_by = page.locator(".finding").first.locator(".made-by")
    expect(made_by).to_have_text("made behind back; the hop only passed it on (certain)")
    expect(made_by).to_be_in_viewport()


def test_a_short_outage_without_a_finding_is_counted(report):
    page = report(reports.outage(100))
    reports.assert_shows_the_outage(page, page.account)
    expect(page.locator(".calm")).to_have_text("No incident was diagnosed. Failed calls seen: 96.")
    expect(page.locator("#caveats")).to_be_hidden()


def test_a_thinned_outage_keeps_its_counts_its_shape_and_its_rare_failures(report):
    page = report(reports.outage(12_000))
    steady = reports.assert_shows_the_outage(page, page.account)[2:-2]
    assert len(steady) > 40 and max(steady) < 1.05 * min(steady)
    expect(page.locator("#caveats")).to_contain_text("of 11,999 events")
    expect(page.locator("#shown")).to_contain_text("Kept: ")
    expect(page.locator(".remarks li")).to_contain_text(['5 of them said something like "etcdserver: no leader"'])

    page.get_by_label("Method").fill("put")
    expect(page.locator(".row.stream .outcome")).to_have_text(["RESOURCE_EXHAUSTED upstream"])
    expect(page.locator("#legend")).to_contain_text("1 failed call")
    page.get_by_label("Method").fill("range")
    rare = "() => JSON.parse(data.textContent).marks.filter((mark) => mark.text.includes('no leader')).length"
    assert page.evaluate(rare) == 5

    page.get_by_role("button", name="Clear filters").click()
    page.locator("#rows").press("End")
    page.locator(".row.connection", has_text="#3").click()
    expect(page.locator("#detail .verdict")).to_have_text("400 failed calls")
    expect(page.locator(".row.thinned", has_text="400 more failed calls").first).to_contain_text("thinned out")


def test_an_answer_that_was_only_trailers_gets_no_earlier_frame(report):
    log = Log()
    log.call(1, 1.5, RANGE, sizes=(6, 0), status="UNAVAILABLE", response_started=True)
    page = report(log)
    expect(page.locator("#detail .step")).to_have_attribute("data-from", "client")


def test_a_long_name_loses_its_service_and_keeps_its_method(report):
    log = Log()
    log.reset(1, 2, method="/shop.v1.InternationalPaymentAuthorizationAndSettlementService/CapturePayment")
    page = report(log)
    parts = page.locator(".row.stream .method > span")
    expect(parts.last).to_have_text("/CapturePayment")
    expect(parts.first).to_have_css("text-overflow", "ellipsis")
    assert parts.evaluate_all("(all) => all.map((part) => part.scrollWidth > part.clientWidth)") == [True, False]
    assert page.evaluate(reports.CUT_OFF) == []


@pytest.mark.parametrize("others", [[], ["healthy"]])
def test_a_rule_names_its_listener_if_there_are_several(report, others):
    log = Log()
    log.events[0].listeners += [events.ListenerInfo(name=name, listen="a:1", upstream="b:1") for name in others]
    log.closed(1, "upstream", upstream_bytes=0)
    (rule,) = parse_rules(report(log).locator(".reinject pre").inner_text().encode(), "copied").rules
    assert rule.match.listener == ["main"] * len(others)


def test_failed_calls_are_counted_for_each_proxy_and_a_probes_questions_are_not(report):
    front, back = Log("front"), Log("back")
    for log in (front, back):
        log.reset(1, 2)
    front.reset(3, 4)
    asked = back.call(
        5, 5.1, "/grpc.reflection.v1.ServerReflection/Info", status="UNIMPLEMENTED", user_agent=PROBE_AGENT
    )
    back.finding(5.1, "proto", "failing-calls", "info", stream=asked.stream).conn = 1
    page = report(front, back)
    reports.assert_shows(page, page.account)
    expect(page.locator("#totals div")).to_contain_text(["failed calls3", "seen at front2", "seen at back1"])
    expect(page.locator("main")).to_contain_text("2 at front, 1 at back. A call seen at two places counts twice.")
    expect(page.locator("#legend")).to_contain_text("counts twice")
    assert "proto" not in [finding["id"] for finding in page.account["findings"]]
    assert page.account["routine"]["probe call"] == 1


def test_json_has_the_findings_in_the_order_of_the_cards(report):
    log = Log()
    for at, severity in enumerate(["error", "info", "warning"], 1):
        log.finding(at, severity, f"some-{severity}", severity)
    page = report(log)
    kinds = [finding["kind"] for finding in page.account["findings"]]
    assert kinds == page.locator(".finding .kind").all_inner_texts() == ["some-error", "some-warning", "some-info"]


def test_rows_say_whose_they_are_and_can_be_filtered_by_that(report):
    first, second, again = Log("host", upstream="a:1"), Log("host", upstream="b:1"), Log("host", upstream="b:1")
    first.reset(1, 2)
    second.reset(11, 12, "STREAM_CLOSED", method=RANGE)
    second.events += [again.ready(20), again.reset(21, 22, method=RANGE)]
    page = report(first, second)
    expect(page.locator("#shown")).to_have_text("3 connections · 3 streams")
    expect(page.locator(".row.stream .place")).to_have_text(["1.log", "1.log", "0.log"])
    expect(page.locator(".row.connection .run")).to_have_text(["run 2", "run 1"])
    page.get_by_label("Seen by").select_option("0.log")
    expect(page.locator(".row .place")).to_have_text(["0.log"] * 3)
    expect(page.locator("#legend")).to_contain_text("1 failed call")
    page.locator(".row.stream").click()
    expect(page.locator("#detail .origin")).to_contain_text("0.log")


def test_a_finding_points_into_its_own_run(report):
    log = Log()
    for start in (0, 10):
        log.ready(start + 0.5)
        log.reset(start + 1, start + 2, method=RANGE if start else WATCH, stream=1)
    log.finding(2, "timer", "stream-timeout", stream=1).conn = 1
    page = report(log)
    page.locator(".row.stream", has_text="KV/Range").first.click()
    page.get_by_role("button", name="Show on the timeline").click()
    expect(page.locator("#detail h3")).to_have_text(WATCH)


def test_only_what_was_seen_to_end_is_drawn_as_ended(report):
    log = Log()
    for conn in (1, 2):
        log.opened(1, conn)
        log.goaway(2, conn=conn, open_streams=[events.OpenStream(stream=1, method=RANGE, age_s=0.5)], open_count=1)
    log.closed(3, conn=2)
    log.opened(4, 3)
    log.stopped(9)
    page = report(log)
    outcomes = ["no end seen", "GOAWAY NO_ERROR upstream", "no end seen", "GOAWAY NO_ERROR upstream", "ended OK"]
    expect(page.locator(".row:not(.lane) .outcome")).to_have_text(outcomes)
    expect(page.locator(".bar.unended")).to_have_count(3)

    log.add(8, events.Limit(limit="events", value=1, effect="they are folded", folded=70))
    log.add(8, events.LogDropped(sink="log", count=9, routine=9))
    page = report(log)
    expect(page.locator("#rows")).not_to_contain_text("ended OK")
    expect(page.locator(".notes li")).to_contain_text(["9 events from its log, all routine", "70 routine events"])
    expect(page.locator("#caveats")).to_contain_text("70 routine events")


def test_a_late_capture_shows_its_goaway_with_no_age_no_rule_and_no_proxy(report, tmp_path):
    ping, goaway = bytes([0, 0, 8, 6]) + bytes(13), frames.goaway(1, codes.ENHANCE_YOUR_CALM, b"too_many_pings")
    packets = [
        Tcp(1, "client", 40000, 2379, 100, 500, ACK, ping),
        Tcp(3, "upstream", 40000, 2379, 500, 100 + len(ping), ACK, goaway),
        Tcp(4, "upstream", 40000, 2379, 500 + len(goaway), 100 + len(ping), ACK | FIN),
    ]
    (tmp_path / "late.pcap").write_bytes(pcap(packets))
    page = report(tmp_path / "late.pcap")
    reports.assert_shows(page, page.account)
    expect(page.locator(".row.connection .outcome")).to_have_text("GOAWAY ENHANCE_YOUR_CALM upstream")
    expect(page.locator("#detail .verdict")).to_have_text("GOAWAY ENHANCE_YOUR_CALM from upstream")
    expect(page.locator("#detail .origin")).to_contain_text("first seen")
    expect(page.locator("#detail .step")).to_contain_text(["too_many_pings"])
    drawn = page.locator(".panes").inner_text()
    assert not [words for words in ("h2scope", "Copy rule", "0 open", "+0s") if words in drawn]


def test_findings_keep_their_causes_candidates_and_text(report):
    log = Log()
    log.opened(1)
    candidate = events.Candidate(cause="disk", summary="The disk is slow.", check=f"Read {HOSTILE}")
    log.finding(2, "frozen", "upstream-frozen").conn = 1
    log.finding(3, "frozen", "upstream-frozen", state="resolved", withdrawn="An old connection got answers.").conn = 1
    log.finding(4, "effect", "effect", caused_by="cause", summary='It said "a `b` c".', candidates=[candidate])
    log.finding(5, "cause", "cause", "info", caused_by="frozen")
    page = report(log)
    expect(page.locator(".finding .heading")).to_have_text(["Incident 1", "cause led to this"])
    expect(page.locator(".finding .sureness")).to_have_text(["likely", "likely · follows from cause"])
    expect(page.locator(".consequence .summary")).to_have_text('It said "a `b` c".')
    expect(page.locator(".candidates li")).to_have_text([f"The disk is slow. Read {HOSTILE_AS_SHOWN}"])
    expect(page.locator(".withdrawn")).to_have_text("upstream-frozen was withdrawn: An old connection got answers.")
    expect(page.locator(".row.connection")).not_to_contain_text("upstream-frozen")


def test_a_files_name_stays_text(report, tmp_path):
    page = report(Log().write(tmp_path / "<img src=x>\u202e\udcff"))
    expect(page.locator("h1")).to_contain_text("<img src=x>\\u202e\\udcff")
    expect(page.locator("#rows")).to_contain_text("No connections.")
    assert len(page.requests) == 1


def test_it_prints_every_card_and_connection_in_light_colours(report):
    log = Log()
    for conn in range(1, 121):
        log.opened(conn, conn)
        for _ in range(15 if conn == 1 else 1):
            log.reset(conn, conn + 0.5, conn=conn)
    for number in range(3):
        log.finding(5 + number, f"f{number}", "stream-timeout", evidence=[f"sign {number}"])
    page = report(log, color_scheme="dark")
    page.emulate_media(media="print")
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    expect(page.locator(".row.connection")).to_have_count(120)
    expect(page.locator(".evidence li:visible")).to_have_count(3)
    expect(page.locator(".row.more")).to_have_text("Not printed: 3 more streams")
    expect(page.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")
    expect(page.locator("body")).to_have_css("color", "rgb(26, 31, 39)")
    expect(page.locator(".bar").last).to_have_css("print-color-adjust", "exact")
    last, legend = page.locator(".row").last.bounding_box(), page.locator("#legend").bounding_box()
    assert last["y"] + last["height"] <= legend["y"] + 1
    page.evaluate("dispatchEvent(new Event('afterprint'))")
    expect(page.locator(".evidence li:visible")).to_have_count(1)


def test_a_phone_shows_times_on_the_axis(report):
    page = report(*reports.STORED["both"], viewport={"width": 375, "height": 700})
    assert page.locator(".tick").count() >= 1
    assert page.evaluate("document.documentElement.scrollWidth") <= 375


def test_a_dash_prints_the_report(tmp_path):
    path = Log().write(tmp_path / "log")
    done = h2scope("explain", path, "--html", "-", cwd=tmp_path)
    assert done.stdout.startswith("<!doctype html>") and done.stdout.endswith("</html>\n")
    assert h2scope("explain", path, "--html", "-", "--json", cwd=tmp_path).returncode == 2
    assert [file.name for file in tmp_path.iterdir()] == ["log"]
