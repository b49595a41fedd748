"""What only a report does."""

from playwright.sync_api import expect

from h2scope import events
from h2scope.page.report import write_report
from tests.support.page_traffic import HOSTILE, HOSTILE_AS_SHOWN
from tests.support.samples import reset


def stamped(event, second, proxy="p", conn=1):
    event.v, event.time, event.proxy, event.conn = 1, events.timestamp(1_700_000_000 + second), proxy, conn
    return event


def finding(name, severity, caused_by=None):
    words = {"summary": name, "evidence": [], "advice": "", "confidence": "likely", "count": 1, "state": "open"}
    return events.Finding(id=name, kind=name, severity=severity, caused_by=caused_by, injected=False, **words)


def report(visit, folder, logged=(), findings=(), title="t", notes=()):
    write_report(folder / "report.html", title, iter(logged), list(findings), list(notes))
    return visit((folder / "report.html").as_uri())


def test_an_empty_report_shows_its_title_and_notes_as_text(visit, tmp_path):
    page = report(visit, tmp_path, title=f"</title>{HOSTILE}\udcff", notes=[HOSTILE])
    expect(page.locator("h1")).to_contain_text(f"</title>{HOSTILE_AS_SHOWN}\\udcff")
    expect(page.locator("#notes")).to_have_text(HOSTILE_AS_SHOWN)
    expect(page.locator("#rows")).to_have_text("No connections.")
    assert len(page.requests) == 1


def test_a_consequence_comes_under_its_cause(visit, tmp_path):
    findings = [
        finding("effect", "error", "cause"),
        finding("aside", "info"),
        finding("loop-a", "warning", "loop-b"),
        finding("loop-b", "warning", "loop-a"),
        finding("cause", "info"),
    ]
    page = report(visit, tmp_path, findings=findings)
    expect(page.locator(".kind")).to_have_text(["cause", "effect", "loop-b", "loop-a", "aside"])
    expect(page.locator(".consequence").first).to_contain_text("follows from cause")


def test_connections_of_other_proxies_and_runs_stay_apart(visit, tmp_path):
    restart = stamped(events.Ready(listeners=[], admin=None), 3, conn=None)
    page = report(visit, tmp_path, [stamped(reset(1), 1), stamped(reset(1), 2, "q"), restart, stamped(reset(1), 5)])
    expect(page.locator("#shown")).to_have_text("3 connections · 3 streams")


def test_a_connection_that_only_a_finding_blames_counts_as_failed(visit, tmp_path):
    opened = [stamped(events.ConnectionOpen(client="a", upstream="b"), conn, conn=conn) for conn in (1, 2)]
    page = report(visit, tmp_path, [*opened, stamped(finding("tls-to-plaintext", "error"), 3)])
    page.get_by_label("Failures only").check()
    expect(page.locator(".row.connection .outcome")).to_have_text(["tls-to-plaintext"])


def test_a_huge_log_keeps_its_failure_and_says_what_was_left_out(visit, tmp_path):
    routine = (stamped(reset(2 * n + 3, routine=True), 1 + n / 100, conn=n // 50 + 1) for n in range(30_000))
    page = report(visit, tmp_path, [stamped(reset(1, code="STREAM_CLOSED"), 0), *routine])
    expect(page.locator("#notes")).to_contain_text("of 30,001 events")
    expect(page.locator("#detail .verdict")).to_contain_text("STREAM_CLOSED")
    assert (tmp_path / "report.html").stat().st_size < 4 << 20


def test_candidates_are_shown_with_their_checks(visit, tmp_path):
    unsure = finding("upstream-hung", "warning")
    unsure.candidates = [events.Candidate(cause="disk", summary="The disk is slow.", check=f"Read {HOSTILE}")]
    page = report(visit, tmp_path, findings=[unsure])
    expect(page.locator(".candidates li")).to_have_text([f"The disk is slow. Read {HOSTILE_AS_SHOWN}"])
    expect(page.locator(".candidates")).to_be_visible()


def test_a_withdrawn_finding_is_no_incident_and_no_cause(visit, tmp_path):
    raised, taken_back = (stamped(finding("upstream-frozen", "error"), second) for second in (2, 3))
    taken_back.state, taken_back.withdrawn = "resolved", "An old connection got answers."
    logged = [stamped(events.ConnectionOpen(client="a", upstream="b"), 1), raised, taken_back]
    page = report(visit, tmp_path, logged, [taken_back, finding("effect", "warning", "upstream-frozen")])
    expect(page.locator(".finding .kind")).to_have_text(["effect"])
    expect(page.locator("#findings")).not_to_contain_text("follows from")
    expect(page.locator("#findings-count")).to_have_text("1 open · 1 withdrawn")
    expect(page.locator(".withdrawn")).to_have_text("upstream-frozen was withdrawn: An old connection got answers.")
    expect(page.locator(".row.connection")).not_to_contain_text("upstream-frozen")
