"""The table of load, a call's client and ids, and a window of time."""

import json
from types import SimpleNamespace

from playwright.sync_api import expect

from h2scope import events
from h2scope.admin.page_view import view_json
from h2scope.outputs.history import History
from tests.support import reports
from tests.support.cli import h2scope
from tests.support.etcd import Etcd
from tests.support.etcd_client import PUT, EtcdClient
from tests.support.logs import RANGE, START, Log, load_row
from tests.support.page_traffic import HOSTILE, HOSTILE_AS_SHOWN
from tests.support.scene import Scene
from tests.support.schedule import Schedule, after

TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"


def rows(page):
    return page.locator(".load .table:visible tbody tr")


def test_the_page_and_the_report_show_who_loads_a_real_etcd(start, run_proxy, visit, tmp_path):
    proxy = run_proxy("--upstream", start(Etcd()).address, "--key-depth=2", "--no-probe", "--log", tmp_path / "log")
    agent = [("grpc.primary_user_agent", "lister")]
    with EtcdClient(proxy.address) as writer, EtcdClient(proxy.address, options=agent) as lister:
        writer.put("/registry/pods/secret-name", "x" * 100_000, wait_for_ready=True, timeout=30)
        for _ in range(7):
            lister.get("/registry/pods/secret-name")
    page = visit(f"http://{proxy.admin}/")
    expect(rows(page).first.locator("td").nth(1)).to_have_text("7")
    expect(rows(page).first).to_contain_text("lister")
    page.get_by_role("button", name="By key prefix").click()
    expect(rows(page).first).to_contain_text("/registry/pods/")
    page.close()
    proxy.stop()
    url, account = reports.report_of([tmp_path / "log"], tmp_path)
    page = visit(url)
    assert reports.assert_shows(page, account)["loads"][0][0][0][1] == "7"
    page.get_by_role("button", name="By method").click()
    expect(rows(page).first).to_contain_text(RANGE)
    assert "secret-name" not in (tmp_path / "report.html").read_text()


def test_the_live_timeline_has_no_mark_for_a_load_event():
    scene, log = Scene(), Log()
    log.load(0, 60, [load_row("10.0.0.1", 1, 1)])
    history = History(scene.scope)
    for event in log.events:
        history.add(event)
    context = SimpleNamespace(history=history, scope=scene.scope, diagnosis=scene.diagnosis, capture=None)
    view = json.loads(b"".join(view_json(context, 0.0, 0)))
    assert ([mark["event"]["event"] for mark in view["marks"]], view["last"], view["thinned"]) == (["ready"], 1, [])


def test_a_heavy_client_leads_the_incident_of_the_slow_calls(visit, tmp_path):
    plan, everything = Schedule(Scene(key_depth=2)), {1: b"/registry/pods/", 2: b"/registry/pods0"}
    plan.client("kube/1").loop(PUT, after(6, 0.3), ping=0.001, until=14).loop(request={1: b"k", 7: 1}, until=14)
    plan.client("lister/3").loop(takes=0.2, request=everything, size=2_000_000, since=6, until=14, pause=0.4)
    scene = plan.run(linger=60)
    (tmp_path / "log").write_bytes(b"\n".join(map(events.encode, scene.log)))
    url, account = reports.report_of([tmp_path / "log"], tmp_path)
    cards = reports.assert_shows(visit(url), account)["cards"]
    wanted = [["Incident 1", "heavy-calls"], ["heavy-calls led to this", "slow-calls"]]
    assert [card["heading"] + card["kind"] for card in cards] == wanted
    late = json.loads(h2scope("explain", "--json", "--since", cards[1]["when"][0][-12:], tmp_path / "log").stdout)
    assert [finding["kind"] for finding in late["findings"]] == ["heavy-calls", "slow-calls"]


def test_a_report_of_a_window_keeps_what_came_before_out_of_its_counts(visit, tmp_path):
    log = Log()
    log.opened(1)
    for minute in range(300):
        log.load(60 * minute + 1, 60 * minute + 61, [load_row(HOSTILE, 100, 1000, estimate=True, watches=minute)])
        who = {"client_subject": "CN=api", "trace_id": TRACE, "request_id": HOSTILE}
        log.call(60 * minute + 20, 60 * minute + 30, RANGE, status="UNAVAILABLE", **who)
    since, until = (events.timestamp(START + at) for at in (601, 781))
    report = tmp_path / "report.html"
    done = h2scope(
        "explain", log.write(tmp_path / "log"), "--json", "--html", report, "--since", since, "--until", until
    )
    page = visit(report.as_uri())
    shown = reports.assert_shows(page, json.loads(done.stdout))
    assert (shown["#legend span"][1], shown["loads"][0][0][0][1]) == ("3 failed calls", "300")
    expect(page.locator(".window")).to_contain_text("from 2027-01-15 08:10:01 UTC to 2027-01-15 08:13:01 UTC")
    expect(rows(page).first).to_contain_text(f"estimate {HOSTILE_AS_SHOWN}")
    expect(rows(page).first.locator("td").last).to_have_text("12")
    expect(page.locator(".row.stream")).to_have_count(3)
    expect(page.locator("#caveats li")).to_have_count(0)
    assert all(tick.startswith("08:1") for tick in page.locator("#axis .tick").all_text_contents())
    assert '"event":"load"' not in report.read_text()
    page.locator(".row.stream").first.click()
    for fact in ("Client10.0.0.9:40000", "CertificateCN=api", f"Trace id{TRACE}", f"x-request-id{HOSTILE_AS_SHOWN}"):
        expect(page.locator("#detail .facts")).to_contain_text(fact)
    assert page.evaluate(reports.CUT_OFF) == []

    h2scope("explain", tmp_path / "log", "--html", report, "--since", "2030-01-01")
    expect(visit(report.as_uri()).locator("#findings")).to_contain_text("No event lies in this window")
