"""Logs as real clients make them, and the comparison of a report with `explain --json`."""

import json
import re

import pytest

from tests.support.cli import h2scope
from tests.support.logs import RANGE, Log
from tests.support.programs import ROOT

PUT = "/etcdserverpb.KV/Put"
VERSION_1 = ROOT / "tests/explain/version-1"
STORED = {
    "front": [VERSION_1 / "front.log"],
    "back": [VERSION_1 / "back.log"],
    "both": [VERSION_1 / "front.log", VERSION_1 / "back.log"],
    "every event": [ROOT / "tests/outputs/every-event-v1.jsonl"],
}
SHOWN = """() => {
    const texts = (node, selector) => [...node.querySelectorAll(selector)].map((found) => found.textContent);
    const each = (selector, read) => [...document.querySelectorAll(selector)].map(read);
    const parts = ["heading", "kind", "summary", "when", "made-by", "advice", "evidence li", "candidates li"];
    return {
        cards: each(".finding", (card) => Object.fromEntries(parts.map((part) => [part, texts(card, "." + part)]))),
        lines: each("#account tbody tr", (row) => texts(row, ".when, .place, .count, .what, .remarks li")),
        loads: each(".load", (card) => [...card.querySelectorAll(".table")].map(
            (table) => [...table.querySelectorAll("tbody tr:not(.total)")].map((row) => texts(row, "td")))),
        bins: each(".bin", (bin) => Number(bin.dataset.count)),
        ...Object.fromEntries([".path", ".notes li", ".routine", "#totals div", "#legend span", ".withdrawn"].map(
            (selector) => [selector, texts(document, selector)])),
    };
}"""
# What is wider or taller than the room that it has.
CUT_OFF = """() => [...document.querySelectorAll("html, .label, .outcome, .parties span, #detail, pre, .finding")]
    .filter((n) => n.scrollWidth > n.clientWidth + 1 || (n.matches(".label, .outcome") && n.scrollHeight > 30))
    .map((node) => node.textContent.slice(0, 80))"""


def outage(events, seconds=78.0):
    """One oversized Put, then Ranges that fail steadily, 400 to a connection; five of them say something else."""
    log, calls = Log(), events - 4
    log.opened(0.5, conn=1)
    log.call(0.5, 0.6, PUT, status="RESOURCE_EXHAUSTED", message="larger than max (5000000 vs. 2097152)")
    odd = {calls // 2 + 3 * number for number in range(5)}
    for number in range(calls):
        at, (conn, place) = 1 + seconds * number / calls, divmod(number, 402)
        if place == 0:
            log.opened(at, conn + 2)
        elif place == 401:
            log.closed(at, conn=conn + 2, calls=400, age_s=seconds * 401 / calls)
        else:
            message = "etcdserver: no leader" if number in odd else f"request {number} timed out"
            log.call(at - 0.0001, at, RANGE, status="UNAVAILABLE", message=message, conn=conn + 2, stream=2 * place - 1)
    return log


def report_of(paths, folder):
    """The report's address, and the account as JSON."""
    done = h2scope("explain", "--json", "--html", folder / "report.html", *paths, timeout=100)
    assert (done.returncode in (0, 1), done.stderr) == (True, "")
    return (folder / "report.html").as_uri(), json.loads(done.stdout)


def _span(first, last):
    first, last = (time[:23].replace("T", " ") for time in (first, last))
    return first if first == last else f"{first} to {last.removeprefix(first[:11])}"


def _has_each_origin(texts, origins):
    assert len(texts) == len(origins)
    for text, origin in zip(texts, origins, strict=True):
        assert text.endswith(origin["summary"] + f" ({origin['confidence']})" * (origin["made_by"] != "unknown"))


def assert_shows(page, account):
    shown, findings = page.evaluate(SHOWN), account["findings"]
    incidents = [card["summary"][0] for card in shown["cards"] if card["heading"]]
    assert incidents == [finding["summary"] for finding in findings if finding["summary"] in incidents]
    assert {finding["summary"] for finding in findings if finding["severity"] != "info"} <= set(incidents)
    in_order = sorted(findings, key=lambda finding: finding["summary"] not in incidents)
    for card, finding in zip(shown["cards"], in_order, strict=True):
        assert card["kind"] + card["summary"] == [finding["kind"], finding["summary"]]
        assert card["evidence li"] == finding["evidence"]
        assert card["candidates li"] == [f"{one['summary']} {one['check']}" for one in finding.get("candidates", [])]
        assert card["advice"] == ["What to do: " + re.sub("[`\n]", "", finding["advice"])]
        place, count, when = card["when"][0].split(" · ")
        assert account["seen_by"][finding["id"]].endswith(place)
        assert count.split()[0] == f"{finding['count']:,}"
        assert when == _span(finding["first_seen"], finding.get("last_seen") or finding["time"])
        _has_each_origin(card["made-by"], account["origins"].get(finding["id"], []))
    for cells, line in zip(shown["lines"], account["timeline"], strict=True):
        assert cells[:4] == [_span(line["first"], line["last"]), line["seen_by"], f"{line['count']:,}", line["what"]]
        for text, said in zip(cells[4:], line["messages"], strict=False):
            assert text.startswith(f"{said['count']:,} ") and said["text"] in text
        _has_each_origin(cells[4 + len(line["messages"]) :], line["origins"])
    for tables, load in zip(shown["loads"], account["top"], strict=True):
        for rows, top in zip(tables, load["tables"].values(), strict=True):
            for cells, row in zip(rows, filter(None, [*top["rows"], top["other"]]), strict=True):
                assert cells[0].startswith("estimate") == row.get("estimate", False)
                assert [*cells[1:3], cells[6]] == [f"{row[name]:,}" for name in ("calls", "errors", "watches")]
    assert shown[".path"] == [f"Path: {path['summary']}" for path in account["paths"]]
    assert shown[".notes li"] == account["notes"]
    assert len(shown[".withdrawn"]) == len(account["withdrawn"])
    assert all(f"{count:,} {what}" in shown[".routine"][0] for what, count in account["routine"].items())
    failed = account["failed_calls"]
    assert f"failed calls{failed:,}" in shown["#totals div"]
    assert shown["#legend span"][1] == f"{failed:,} failed call" + "s" * (failed != 1)
    assert sum(shown["bins"]) >= failed - 0.01
    return shown


def assert_shows_the_outage(page, account):
    shown = assert_shows(page, account)
    assert sum(shown["bins"]) == pytest.approx(account["failed_calls"])
    return shown["bins"]
