"""The account of one proxy's logs, and the command around it."""

import contextlib
import gzip
import json
import os
import pty
import random
import subprocess
import tracemalloc
from pathlib import Path

import pytest

from h2scope import events
from h2scope.explain import calls, digest, findings, milestones, witnesses
from h2scope.explain.logs import LogStats, read_events
from h2scope.explain.reading import Reading
from h2scope.explain.render import Renderer
from h2scope.explain.selection import Selection
from tests.support.cli import EXECUTABLE, h2scope
from tests.support.logs import RANGE, Log

VERSION_1 = Path(__file__).with_name("version-1")


def text_of(account):
    return Renderer(account, colour=False, width=100).text()


def test_a_long_list_of_rules_says_that_it_is_cut():
    loaded = events.Rules(action="loaded", source="file", rules=list("abcdefghijklm"), armed=13)
    assert milestones.describe(loaded) == "rules loaded: a, b, c, d, e, f, g, h, i, j and 3 more"


def incident():
    log = Log()
    log.opened(1)
    log.reset(1, 2, "CANCEL", "client", routine=True)
    log.reset(3, 4, "STREAM_CLOSED")
    log.finding(9, "lost", "lease-lost", caused_by="drop")
    log.finding(10, "drop", "goaway-dropped-streams")
    log.finding(20, "drop", "goaway-dropped-streams", count=7)
    log.finding(9.5, "pings", "too-many-pings", "warning")
    log.finding(1, "blip", "upstream-down", "info")
    return log


def test_causes_come_before_consequences_and_repeats_fold(account_of):
    account = account_of(incident())
    assert [(finding.id, finding.count) for finding in account.findings] == [
        ("blip", 1), ("drop", 7), ("lost", 1), ("pings", 1),
    ]  # fmt: skip
    text = text_of(account)
    order = ["Incident 1", "goaway-dropped-streams led to this", "Incident 2", "Other findings", "upstream-down"]
    assert sorted(order, key=text.index) == order


def test_routine_noise_is_counted_and_left_out(account_of):
    account = account_of(incident())
    assert account.routine == {"connection": 1, "reset": 1, "cancelled call": 1}
    assert [line.what for line in account.timeline] == [
        "/etcdserverpb.Watch/Watch: RST_STREAM STREAM_CLOSED from the upstream"
    ]


def test_a_reset_and_its_call_count_once_whatever_comes_between(account_of):
    log = Log()
    log.reset(1, 2)
    log.events.insert(-1, log.add(2, events.Watch(action="ended", stream=1, watch_id=0), conn=1))
    assert [line.count for line in account_of(log).timeline] == [1]


def test_a_finding_keeps_its_worst_words_and_its_last_state(account_of):
    log = Log()
    log.finding(1, "down", "upstream-down", "info")
    log.finding(9, "down", "upstream-down", "error", summary="Down for long.")
    log.finding(20, "down", "upstream-down", "info", state="resolved", count=4)
    (finding,) = account_of(log).findings
    assert (finding.severity, finding.summary, finding.state, finding.count) == (
        "error",
        "Down for long.",
        "resolved",
        4,
    )


def test_findings_that_cause_each_other_are_each_told_once(account_of):
    log = Log()
    for at, (name, cause) in enumerate(("ab", "ba", "cc", "dz")):
        log.finding(at, name, "failing-calls", caused_by=cause)
    assert sorted(finding.id for finding in account_of(log).findings) == list("abcd")


def test_rotated_files_in_any_order_are_one_proxy(tmp_path, account_of):
    lines = incident().lines()
    (tmp_path / "log.2.gz").write_bytes(gzip.compress(b"".join(lines[:4])))
    (tmp_path / "log.1").write_bytes(b"".join(lines[4:8]))
    (tmp_path / "log").write_bytes(b"".join(lines[8:]))
    account, proxies = Reading().account_of([str(tmp_path / name) for name in ("log", "log.1", "log.2.gz", "log")])
    whole = account_of(incident())
    assert len(proxies) == 1
    assert (account.findings, account.timeline, account.routine) == (whole.findings, whole.timeline, whole.routine)


def test_a_restart_is_a_milestone(account_of):
    log = Log()
    log.stopped(5)
    log.ready(9)
    assert [line.what for line in account_of(log).timeline] == ["the proxy started again"]


def test_a_proxy_whose_clock_went_back_is_still_one_proxy(tmp_path):
    (tmp_path / "log").write_bytes(b"".join(incident().lines()) * 3)
    account, proxies = Reading().account_of([str(tmp_path / "log")])
    assert (len(proxies), account.failed_calls, account.paths) == (1, 3, [])


def test_what_could_not_be_seen_is_never_called_healthy(account_of):
    log = Log()
    log.closed(2, inspection="tls-only")
    text = text_of(account_of(log))
    assert "see the notes" in text and "could not be seen into" in text


def test_text_from_a_log_stays_text(account_of):
    hostile = "\x1b]0;title\x07\u202e\r"
    log = Log(hostile)
    log.call(1, 2, hostile, status="UNKNOWN", message=hostile)
    log.goaway(2, debug=hostile, routine=False)
    log.finding(3, hostile, hostile, summary=hostile, evidence=[hostile], advice=hostile)
    log.finding(4, "next", "lease-lost", caused_by=hostile)
    assert all(char.isprintable() or char == "\n" for char in text_of(account_of(log, Log())))


def test_logs_of_format_version_1_still_open():
    """These files were written by release 0.1.0. Never regenerate them."""
    stats = LogStats()
    kinds = {event.event for name in ("front.log", "back.log") for event in read_events(str(VERSION_1 / name), stats)}
    assert (stats.unreadable, stats.unknown) == (0, 0)
    assert kinds >= {
        "ready",
        "connection_open",
        "connection_close",
        "rst_stream",
        "call",
        "fault",
        "finding",
        "stopped",
    }
    account, _ = Reading().account_of([str(VERSION_1 / "front.log"), str(VERSION_1 / "back.log")])
    assert "hop-fault" in [finding.kind for finding in account.findings]


_ODD_VALUES = {
    int: [0, -1, 2**31, 2**63, 2**64 - 1, -(2**63), 10**400],
    float: [0.0, -1.0, 1e-300, 1e12, 1e308, -1e308],
    str: ["", "\0", "x" * 5000, "OK", "client", "proxy", "unseen", "1970-01-01T00:00:00Z", "9999-12-31T23:59:59Z"],
    bool: [True, False],
}


def spoil(value, rng, rate):
    if isinstance(value, dict):
        return {name: item if name == "event" else spoil(item, rng, rate) for name, item in value.items()}
    return rng.choice(_ODD_VALUES.get(type(value), [None, []])) if rng.random() < rate else value


@pytest.mark.parametrize("seed", range(80))
def test_no_values_in_a_log_make_it_raise(tmp_path, seed):
    rng = random.Random(seed)
    paths = []
    for name in ("front.log", "back.log"):
        first, *rest = (VERSION_1 / name).read_text().splitlines()
        lines = [json.dumps(spoil(json.loads(line), rng, rng.choice([0, 0.02, 0.1]))) for line in [first, *rest * 2]]
        paths.append(tmp_path / name)
        paths[-1].write_text("\n".join(lines))
    selection = Selection()
    account, proxies = Reading(on_entry=selection.add).account_of([str(path) for path in paths])
    assert selection.html(account, proxies).endswith(b"</html>\n")
    assert sum(source.events + source.unreadable_lines for source in account.inputs) > 0
    assert "\0" not in text_of(account)


def test_endless_variety_takes_bounded_memory(tmp_path, monkeypatch):
    bounds = {
        calls: ["MOST_NAMES"],
        findings: ["MOST_FINDINGS"],
        digest: ["MOST_FAILURE_GROUPS", "MOST_MILESTONES"],
        witnesses: ["MOST_WITNESSES", "MOST_VANTAGES"],
    }
    for module, names in bounds.items():
        for name in names:
            monkeypatch.setattr(module, name, 20)
    log = Log()
    for number in range(2000):
        unique = f"{number:05}" * 200
        log.name = "front" if number % 2 else unique
        log.call(number, number + 1, unique, status=unique, rule=unique)
        log.goaway(number, debug=unique, routine=False).listener = unique
        log.finding(number, unique, unique, "error" if number == 1999 else "info", summary=unique)
    path = log.write(tmp_path / "log")
    tracemalloc.start()
    try:
        account, _ = Reading().account_of([path])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 3 << 20
    assert any("could not be included" in note for note in account.notes)
    assert "error" in {finding.severity for finding in account.findings}


def test_a_report_keeps_the_start_of_an_incident_in_a_flood(tmp_path):
    log = Log()
    log.reset(1, 2, "STREAM_CLOSED", message="the first sign")
    for number in range(4000):
        log.reset(3 + number / 1000, 4 + number / 1000, method=RANGE)
    selection = Selection()
    account, proxies = Reading(on_entry=selection.add).account_of([log.write(tmp_path / "log")])
    page = selection.html(account, proxies).decode()
    assert "the first sign" in page and "The timeline leaves out" in page


def test_the_exit_status_follows_the_worst_finding(tmp_path):
    calm = Log()
    calm.finding(1, "pings", "too-many-pings", "warning")
    assert h2scope("explain", calm.write(tmp_path / "calm")).returncode == 0
    done = h2scope("explain", "--json", "--html", tmp_path / "r.html", incident().write(tmp_path / "log"))
    assert (done.returncode, done.stderr) == (1, "")
    told = [events.decode(json.dumps(finding)) for finding in json.loads(done.stdout)["findings"]]
    assert [finding.id for finding in told] == ["drop", "lost", "pings", "blip"]
    assert "About lease-lost." in (tmp_path / "r.html").read_text()


@pytest.mark.parametrize("arguments", [["-"], [], ["/dev/stdin"]])
def test_standard_input(arguments):
    content = gzip.compress(b"a stray line\n" + b"".join(incident().lines())[:-9])
    done = subprocess.run([EXECUTABLE, "explain", *arguments], input=content, capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (1, b"")
    assert b"Skipped 2 lines" in done.stdout and b"last line was cut" in done.stdout and b"\x1b" not in done.stdout


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["absent"], "cannot read absent: No such file"),
        (["empty"], "empty holds no events"),
        (["prose"], "neither an h2scope log"),
        (["--html", "prose", "log"], "would overwrite prose"),
        (["--html", "nowhere/r.html", "log"], "folder does not exist"),
        (["--html", ".", "log"], "cannot write .: Is a directory"),
    ],
)
def test_bad_input_is_one_line(tmp_path, arguments, words):
    (tmp_path / "empty").touch()
    (tmp_path / "prose").write_text("12:00:01 rst_stream CANCEL\n")
    incident().write(tmp_path / "log")
    done = h2scope("explain", *arguments, cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert words in done.stderr


def test_a_terminal_gets_a_progress_bar(tmp_path):
    path = tmp_path / "log"
    path.write_bytes(b"".join(incident().lines()) * 2000)
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(
        [EXECUTABLE, "explain", "--json", path], stdout=subprocess.DEVNULL, stderr=theirs, env=environment
    ):
        os.close(theirs)
        shown = b""
        with open(ours, "rb", 0) as terminal, contextlib.suppress(OSError):
            while chunk := terminal.read(4096):
                shown += chunk
    assert b"Reading" in shown and b"100%" in shown


def test_a_dumb_terminal_gets_no_escapes(tmp_path):
    path = tmp_path / "log"
    path.write_bytes(b"".join(incident().lines()) * 2000)
    shown = {}
    for term in ("xterm", "dumb"):
        ours, theirs = pty.openpty()
        environment = os.environ | {"TERM": term, "NO_COLOR": ""}
        with subprocess.Popen([EXECUTABLE, "explain", path], stdout=theirs, stderr=theirs, env=environment):
            os.close(theirs)
            shown[term] = b""
            with open(ours, "rb", 0) as terminal, contextlib.suppress(OSError):
                while chunk := terminal.read(4096):
                    shown[term] += chunk
    assert b"\x1b[1m" in shown["xterm"] and b"Incident 1" in shown["dumb"] and b"\x1b" not in shown["dumb"]


@pytest.mark.parametrize(
    ("action", "line"), [("expired", "a lease expired"), ("invalid_ttl", "a lease was answered with an impossible TTL")]
)
def test_a_lease_is_told_as_its_event_has_it(account_of, action, line):
    log = Log()
    log.add(1, events.Lease(action=action, lease="1"), conn=1)
    assert [own.what for own in account_of(log).timeline] == [line]


@pytest.mark.parametrize("severity", ["warning", "info"])
def test_candidates_are_shown_with_their_checks(account_of, severity):
    log = Log()
    candidate = events.Candidate(cause="slow-disk", summary="The disk is slow.", check="Read its metrics.")
    log.finding(1, "hung", "upstream-hung", severity, confidence="possible", candidates=[candidate])
    account = account_of(log)
    assert account.findings[0].candidates == [candidate]
    assert "Candidate: The disk is slow. Read its metrics." in text_of(account)


def test_a_withdrawn_finding_is_no_incident_and_no_cause(tmp_path):
    log = Log()
    log.finding(1, "frozen", "upstream-frozen")
    log.finding(2, "slow", "failing-calls", "warning", caused_by="frozen")
    log.finding(3, "frozen", "upstream-frozen", state="resolved", withdrawn="An old connection got answers.")
    path = log.write(tmp_path / "log")
    done, account = h2scope("explain", path), json.loads(h2scope("explain", "--json", path).stdout)
    assert done.returncode == 0 and done.stdout.count("upstream-frozen") == 1 and "follows from" not in done.stdout
    assert "upstream-frozen: An old connection got answers." in done.stdout
    assert [(one["id"], one["caused_by"]) for one in account["findings"]] == [("slow", None)]
    assert [one["withdrawn"] for one in account["withdrawn"]] == ["An old connection got answers."]


@pytest.mark.parametrize("story", [["open", "withdrawn", "open"], ["open", "resolved", "open", "withdrawn"]])
def test_a_withdrawal_takes_back_only_its_own_occasion(account_of, story):
    log = Log()
    for at, step in enumerate(story, 1):
        state, reason = "open" if step == "open" else "resolved", "Not so." if step == "withdrawn" else None
        log.finding(at, "frozen", "upstream-frozen", state=state, withdrawn=reason)
    account = account_of(log)
    assert ([one.withdrawn for one in account.findings], account.withdrawn) == ([None], [])


@pytest.mark.parametrize("killed", [False, True])
def test_a_log_without_a_client_says_so(account_of, killed):
    log = Log()
    if not killed:
        log.stopped(9)
    account = account_of(log)
    text = text_of(account)
    assert account.no_client == ["front"] and ("as far as its log goes" in account.notes[0]) == killed
    assert "No client connected to front." in text and "http_proxy" in text and "No incident" not in text


@pytest.mark.parametrize("case", ["used", "no start", "filtered", "only findings", "dropped"])
def test_a_log_that_may_have_had_clients_does_not(account_of, case):
    log = Log(ready=case != "no start")
    if case == "used":
        log.opened(1)
    elif case == "no start":
        log.add(1, events.Rules(action="loaded", source="file", rules=[], armed=0))
    elif case == "filtered":
        log.stopped(9).connections = 3
    elif case == "only findings":
        log.finding(1, "blip", "upstream-down", "info")
    else:
        log.add(1, events.LogDropped(sink="file", count=4))
    assert "No client" not in text_of(account_of(log))


def test_long_findings_are_bounded_by_their_size(account_of, monkeypatch):
    monkeypatch.setattr(findings, "MOST_FINDING_BYTES", 100_000)
    log = Log()
    for size in (1, 1000):
        for number in range(50):
            log.finding(size + number, f"f{number}", "stream-timeout", count=size, evidence=["x" * size] * 20)
    account = account_of(log)
    assert [finding.count for finding in account.findings] == [1000] * 50
    assert sum(len(events.encode(finding)) for finding in account.findings) < 130_000


def test_a_rare_error_text_is_told_apart_from_a_flood(account_of):
    log = Log()
    for number in range(50):
        log.call(number, number + 1, status="UNAVAILABLE", message="no leader" if number == 20 else f"late {number}")
    text = text_of(account_of(log))
    assert '49 of them said something like "late 0"' in text and '1 of them said something like "no leader"' in text


def test_many_findings_share_the_room_for_their_calls(account_of, monkeypatch):
    monkeypatch.setattr(findings, "OCCURRENCES_IN_ALL", 40)
    log = Log()
    for conn in range(1, 31):
        for number in range(10):
            log.finding(conn, f"f{number}", "stream-timeout", count=conn).conn = conn
    named = [[one.conn for one in finding.occurrences] for finding in account_of(log).findings]
    assert named == [[1, 2, 29, 30]] * 10
