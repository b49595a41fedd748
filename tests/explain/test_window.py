"""`--since` and `--until`."""

import json
from dataclasses import replace

import pytest

from h2scope import events
from h2scope.config.errors import ConfigError
from h2scope.explain.reading import Reading
from h2scope.explain.render import Renderer
from h2scope.explain.window import AskedWindow
from tests.support import recordings
from tests.support.cli import h2scope
from tests.support.logs import RANGE, START, Log
from tests.support.pcap import pcap, segments

HOUR, DAY = 3600, 86_400


def at(seconds):
    return events.timestamp(START + seconds)


@pytest.fixture
def between(tmp_path):
    """The account of some `Log`s, between two times that are typed or are seconds from START."""

    def between(since, until, *logs):
        paths = [log.write(tmp_path / f"{number}.log") for number, log in enumerate(logs)]
        typed = [at(time) if isinstance(time, int | float) else time for time in (since, until)]
        return Reading(window=AskedWindow(*typed)).account_of(paths)[0]

    return between


def text_of(account):
    return " ".join(Renderer(account, False, 120).text().split())


def resolved(since, until, last=HOUR):
    assert at(0) == "2027-01-15T08:00:00.000000Z"
    stretch, _ = AskedWindow(since, until).within(START, START + last)
    return pytest.approx((stretch.since - START, stretch.until - START), abs=1e-6)


@pytest.mark.parametrize(
    "typed",
    [
        "2027-01-15T08:10:00Z", "2027-01-15t08:10:00.000000000z", "2027-01-15T10:10:00+02:00", "2027-01-15 08:10",
        "2027-01-15 03:10:00 -0500", "2027-01-15 08:10:00 +0000 UTC", "2027/01/15 08:10:00", "01-15 08:10:00.000",
        "08:10", "8:10:00", "08:10:00,000", " 08:10 UTC ", "13:40+05:30", "23:10-09", "50m", "50M", "-50m",
        "50 min ago", "3000s",
    ],
)  # fmt: skip
def test_a_time_is_read_as_people_type_it(typed):
    assert resolved(typed, None) == (600, float("inf"))


@pytest.mark.parametrize(
    ("since", "until", "last", "wanted"),
    [
        ("10m", "5m", HOUR, (3000, 3300)),
        ("2027-01-15", "08:30", HOUR, (-8 * HOUR, 1800)),
        ("07:00", "10:00", HOUR, (-HOUR, 2 * HOUR)),
        ("00:00", "23:00", HOUR, (-8 * HOUR, 15 * HOUR)),
        ("10:00", "11:00", HOUR, (2 * HOUR, 3 * HOUR)),
        ("08:10", "08:10", HOUR, (600, 600)),
        ("08:10", "10m", HOUR, (600, 3000)),
        ("23:50", "00:10", DAY, (16 * HOUR - 600, 16 * HOUR + 600)),
        ("09:00", "09:30", 3 * DAY, (2 * DAY + HOUR, 2 * DAY + 5400)),
        ("2027-01-16T09:00", "09:30", 3 * DAY, (DAY + HOUR, DAY + 5400)),
        ("2027-01-16T09:00", "09:00", 3 * DAY, (DAY + HOUR, DAY + HOUR)),
        ("09:00", "2027-01-16T09:30", 3 * DAY, (DAY + HOUR, DAY + 5400)),
    ],
)
def test_a_time_of_day_falls_on_the_day_that_fits(since, until, last, wanted):
    assert resolved(since, until, last) == wanted


@pytest.mark.parametrize(
    ("since", "until", "words"),
    [
        ("08:30", "08:10", "--since 08:30 is later than --until 08:10"),
        ("2027-01-15T08:30:00Z", "2027-01-15T08:10:00Z", "is later than"),
        ("5m", "10m", "--since takes the larger one"),
        ("5m", "08:10", "2027-01-15 08:55:00 UTC and 2027-01-15 08:10:00 UTC"),
        ("10", None, "--since '10' is not a time; write it like"),
        (None, "", "--until '' is not a time"),
        ("14:05 CET", None, "14:05.02:00"),
        ("25:00", None, "hour must be in"),
        ("2027-02-30", None, "day is out of range"),
        ("15/01/2027 08:10", None, "is not a time"),
        ("01/02 08:10", None, "is not a time"),
        ("08:10+99", None, "no zone is that far"),
    ],
)
@pytest.mark.parametrize("last", [HOUR, HOUR + 3 * DAY])
def test_what_is_no_window_is_refused(since, until, words, last):
    with pytest.raises(ConfigError, match=words):
        AskedWindow(since, until).within(START + HOUR - last, START + HOUR)


def steady():
    """Each ten seconds a failure, a success and a brief connection, on top of one that is open throughout."""
    log = Log(log_calls=True)
    log.opened(1)
    for second in range(10, 600, 10):
        log.call(second - 0.1, second + 0.000456, RANGE, status="UNAVAILABLE", message="no leader")
        log.call(second + 1, second + 1.1, RANGE)
        log.opened(second + 2, conn=second)
        log.closed(second + 3, conn=second)
        log.goaway(second + 4, code="ENHANCE_YOUR_CALM", code_value=11, routine=False)
    log.stopped(600)
    return log


def test_only_the_window_is_counted(between):
    account = between("08:01:40", "08:02:29", steady())
    assert (account.failed_calls, [line.count for line in account.timeline]) == (5, [5, 5])
    assert account.routine == {"connection": 5, "orderly close": 5, "successful call": 5}
    assert (account.first, account.last, account.no_client) == (at(100.000456), at(144), [])
    assert (account.window.since, account.window.until, account.window.last) == (at(100), at(149), at(600))
    assert (
        "Window: from 2027-01-15 08:01:40 UTC to 2027-01-15 08:02:29 UTC. The whole input runs from 2027-01-15 "
        "08:00:00 UTC to 2027-01-15 08:10:00 UTC. No zone was given for 08:01:40 and 08:02:29, so UTC was used. No "
        "incident was diagnosed in this window."
    ) in text_of(account)


def test_a_time_that_was_copied_from_the_account_takes_in_its_own_event(between):
    assert between("08:01:40.000", "08:01:40.000", steady()).failed_calls == 1


@pytest.mark.parametrize(
    ("since", "until", "words"),
    [
        ("09:00", None, "it begins after the input ends"),
        (None, "07:00", "it ends before the input begins"),
        (105, 108, "though the input has events before and after it"),
    ],
)
def test_an_empty_window_is_not_called_healthy(between, since, until, words):
    account = between(since, until, steady())
    assert (account.first, account.timeline, account.routine) == (None, [], {})
    assert words in text_of(account) and "No incident" not in text_of(account)


def sighted(log, name, times, written, **fields):
    """A finding that is seen at these times, and written at those, as the store does it."""
    for when in written:
        seen = [time for time in times if time <= when]
        listed = [events.Occurrence(time=at(time), conn=1, stream=int(time * 20) + 1) for time in seen]
        known = {"first_seen": at(times[0]), "last_seen": at(seen[-1]), "count": len(seen)}
        log.finding(when, name, name, occurrences=listed[:10] + listed[10:][-90:], **known | fields)


def test_a_finding_has_the_count_of_the_window_and_says_what_lies_beyond(between):
    log = steady()
    sighted(log, "early", [10, 20], [10, 20])
    sighted(log, "early", [10, 20], [80], state="resolved")
    sighted(log, "throughout", list(range(10, 600, 10)), [10, 20, 40, *range(85, 600, 60), 599])
    sighted(log, "within", [110, 120], [110, 160])
    sighted(log, "around", [20, 400], [20, 400])
    sighted(log, "late", [300], [300])
    account = between(100, 149, log)
    assert {one.id: (one.count, len(one.occurrences)) for one in account.findings} == {
        "throughout": (5, 5),
        "within": (2, 2),
    }
    assert list(account.beyond_window) == ["throughout"]
    assert "Seen 59 times in all, first at 2027-01-15 08:00:10 UTC, and 5 of those in the window." in text_of(account)


def test_a_count_that_the_log_cannot_split_is_given_as_a_range(between):
    log = steady()
    sighted(log, "flood", [50 + step / 10 for step in range(1000)], [50, 105, 160])
    account = between(90, None, log)
    assert account.findings[0].count <= 600 <= account.beyond_window["flood"].most_inside < 1000
    assert "and 539 to 990 of those in the window" in text_of(account)


def test_what_a_finding_became_afterwards_is_not_the_windows_unless_it_was_withdrawn(between):
    log = steady()
    for name, later in (("grows", {}), ("wrong", {"state": "resolved", "withdrawn": "It was not so."})):
        sighted(log, name, [110], [110], severity="warning")
        sighted(log, name, [110, 300], [300], **later)
    account = between(100, 149, log)
    assert [(one.id, one.severity, one.count) for one in account.findings] == [("grows", "warning", 1)]
    assert [one.id for one in account.withdrawn] == ["wrong"]


def test_an_earlier_cause_is_kept_for_its_consequence(between):
    log = steady()
    sighted(log, "cause", [90], [90])
    sighted(log, "consequence", [110], [110], caused_by="cause")
    account = between(100, 149, log)
    assert [(one.id, one.count) for one in account.findings] == [("cause", 0), ("consequence", 1)]
    assert "Not seen in the window, and shown as the cause of what was." in text_of(account)


@pytest.mark.parametrize("is_resolved", [False, True])
def test_a_state_that_is_written_once_lasts_into_the_window(between, is_resolved):
    log = steady()
    alarm = {"cause": "etcd-alarm", "first_seen": at(20)}
    log.finding(20, "alarm", "etcd-alarm", last_seen=at(20), **alarm)
    if is_resolved:
        log.finding(500, "alarm", "etcd-alarm", last_seen=at(480), state="resolved", **alarm)
    account = between(100, 149, log)
    assert [one.id for one in account.findings] == ["alarm"]
    assert "It began before the window, at 2027-01-15 08:00:20 UTC, and lasted into it." in text_of(account)
    log.ready(700)
    log.opened(710)
    assert between(705, None, log).findings == []


@pytest.mark.parametrize(("resolved_at", "lasted"), [(110, True), (120, False)])
def test_a_state_lasts_until_it_is_seen_to_end_but_not_until_it_expires(between, resolved_at, lasted):
    log = steady()
    sighted(log, "heavy-calls", [90], [90], cause="heavy-unbounded-reads")
    sighted(log, "heavy-calls", [90], [resolved_at], cause="heavy-unbounded-reads", state="resolved")
    assert bool(between(100, 149, log).findings) == lasted


@pytest.mark.parametrize("later", [{"times": [90], "state": "resolved"}, {"times": [90, 380]}])
def test_a_finding_that_only_had_not_expired_is_a_note(between, later):
    log = steady()
    log.events[-1].time = at(DAY)
    sighted(log, "timer", [90], [90], cause="stream-timeout")
    sighted(log, "timer", written=[390], cause="stream-timeout", **later)
    account = between(100, 149, log)
    assert account.findings == []
    assert "The error timer at front had not ended when the window began" in account.notes[0]


@pytest.mark.parametrize("skew", [0, 97, -7200])
def test_the_window_is_by_the_accounts_clock_and_calls_are_paired_across_its_edge(between, skew):
    front, back = Log("front", log_calls=True), Log("back", skew=skew, log_calls=True)
    for log, lag in ((front, 0), (back, 0.002)):
        for number in range(8):
            log.call(1 + number**1.5 + lag, 1.01 + number**1.5 - lag, RANGE, sizes=(10 + number, 50))
        for start in (30, 41, 55):
            log.reset(start + lag, start + 2 - lag)
    account = between(43, 60, front, back)
    assert account.failed_calls_by == {"front": 2, "back": 1}
    assert [(one.made_by, one.count, one.confidence) for one in account.timeline[0].origins] == [("back", 2, "certain")]


def test_the_halves_of_a_capture_add_up(tmp_path):
    path = tmp_path / "front.pcap"
    path.write_bytes(pcap(segments(recordings.load("mesh/defect-front").steps)))

    def explain(*flags):
        return json.loads(h2scope("explain", "--json", "--log-calls", *flags, path).stdout)

    whole = explain()
    failures = [event["time"] for event in whole["events"] if event["event"] == "call" and not event["routine"]]
    middle = failures[len(failures) // 2]
    early, late = explain("--until", middle), explain("--since", middle[:-1] + "0Z")
    at_the_middle = [event for event in whole["events"] if event["time"] == middle]
    assert len(early["events"]) + len(late["events"]) == len(whole["events"]) + len(at_the_middle)
    assert early["failed_calls"] + late["failed_calls"] == whole["failed_calls"] + failures.count(middle)
    assert 0 < late["failed_calls"] < whole["failed_calls"]
    all_of_it = explain("--since", "1d")
    assert [(one["id"], one["count"]) for one in all_of_it["findings"]] == [
        (one["id"], one["count"]) for one in whole["findings"]
    ]
    assert (all_of_it["timeline"], all_of_it["beyond_window"]) == (whole["timeline"], {})


def test_a_captures_finding_that_had_ended_is_not_in_a_later_window(tmp_path):
    steps = recordings.load("mesh/defect-front").steps
    healthy = recordings.load("mesh/fixed-front").steps
    later = [replace(step, time=step.time + DAY, conn=step.conn + 100) for step in healthy]
    (tmp_path / "pcap").write_bytes(pcap(segments([*steps, *later])))
    account, _ = Reading(window=AskedWindow("1h", None)).account_of([str(tmp_path / "pcap")])
    assert account.first and "goaway-dropped-streams" not in text_of(account)


def test_a_pipe_can_be_counted_back_from_its_end_and_only_the_window_sets_the_exit_status():
    log = steady()
    sighted(log, "early", [10], [10])
    done = h2scope("explain", "--json", "--since", "1m", "-", input=b"".join(log.lines()).decode())
    assert (done.returncode, json.loads(done.stdout)["failed_calls"]) == (0, 6)
    done = h2scope("explain", "--since", "1m", "--until", "2m", "-", input="")
    assert done.returncode == 2 and "--since 1m is later than --until 2m" in done.stderr
