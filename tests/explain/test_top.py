"""The tables of load in an account."""

import tracemalloc
from dataclasses import replace

import pytest

from h2scope import events
from h2scope.explain.reading import Reading
from h2scope.explain.render import Renderer
from h2scope.explain.window import AskedWindow
from tests.explain.test_hops import timed_out, two_sides
from tests.support import recordings
from tests.support.logs import RANGE, START, WATCH, Log, load_row
from tests.support.pcap import pcap, segments
from tests.support.reports import VERSION_1


@pytest.fixture
def read(tmp_path):
    """Each input is a `Log`, a file's bytes or a path. The window is in seconds from START."""

    def read(*inputs, window=None, **options):
        paths = []
        for number, one in enumerate(inputs):
            paths.append(tmp_path / str(number) if isinstance(one, Log | bytes) else one)
            if paths[-1] is not one:
                paths[-1].write_bytes(one if isinstance(one, bytes) else b"".join(one.lines()))
        asked = window and AskedWindow(*(events.timestamp(START + at) for at in window))
        return Reading(window=asked, **options).account_of(list(map(str, paths)))[0]

    return read


def cells(load, by, *names):
    return [(row.name, *(getattr(row, name) for name in names or ["calls"])) for row in load.tables[by].rows]


def covered(load):
    return load.tables["client"].since[14:19], load.tables["client"].until[14:19]


def busy(name="front", minutes=5, stops=True, **options):
    """Each minute a hundred small calls from one client, and ten large ones from another."""
    log = Log(name, **options)
    log.opened(0.5)
    for minute in range(minutes):
        rows = [load_row("10.0.0.1", 100, 1000, errors=1, watches=minute + 1), load_row("10.0.0.2", 10, 10**7)]
        log.load(minute * 60 + 0.5, minute * 60 + 60.5, rows)
    if stops:
        last = log.events.pop()
        log.stopped(minutes * 60 + 0.5).load = [last]
    return log


def test_the_intervals_are_added_up_but_for_the_open_watches(read):
    account = read(busy())
    (load,) = account.top
    assert cells(load, "client", "calls", "errors", "watches") == [("10.0.0.2", 50, 0, 0), ("10.0.0.1", 500, 5, 5)]
    assert (cells(load, "method"), load.tables["client"].total.calls) == ([(RANGE, 550)], 550)
    assert (covered(load), load.notes, account.routine, account.timeline) == (
        ("00:00", "05:00"),
        [],
        {"connection": 1},
        [],
    )
    assert "--key-depth" in load.tables["prefix"].notes[0]
    assert "50 0 500B 47.7MiB 500ms 0 10.0.0.2" in " ".join(Renderer(account, False, 120).text().split())


@pytest.mark.parametrize(
    ("window", "calls", "watches", "times", "note"),
    [
        ((30, 200), 220, 3, ("01:00", "03:00"), "This leaves out the edges of the window"),
        ((70, 130), 220, 2, ("01:00", "03:00"), "These counts reach outside the window"),
        ((70, 80), 110, 0, ("01:00", "02:00"), "These counts reach outside the window"),
    ],
)
def test_a_window_takes_whole_intervals_and_says_which(read, window, calls, watches, times, note):
    (load,) = read(busy(), window=window).top
    total = load.tables["client"].total
    assert (total.calls, total.watches, covered(load)) == (calls, watches, times) and note in load.notes[0]
    assert load.beyond_window == ("outside" in note)


def test_with_every_call_logged_a_window_is_exact(read):
    log = Log(log_calls=True)
    for second in range(1, 300):
        log.call(second - 0.01, second, RANGE, client="10.0.0.1:5", detail={"prefix": "/a/"})
    for minute in range(4):
        log.load(minute * 60 + 0.5, minute * 60 + 60.5, [load_row("10.0.0.1", 60, 1800)], prefix="/a/")
    for window, calls in (((30, 200), 171), ((70, 80), 11), (None, 299)):
        (load,) = read(log, window=window).top
        assert [cells(load, by) for by in load.tables] == [[("10.0.0.1", calls)], [(RANGE, calls)], [("/a/", calls)]]


def test_a_stream_that_began_before_the_window_does_not_bring_its_bytes(read):
    log = Log(log_calls=True)
    log.call(1, 100, WATCH, sizes=(20, 10**6), request_open=True)
    (load,) = read(log, window=(50, 100)).top
    assert cells(load, "method", "calls", "bytes", "time_s", "estimate") == [(WATCH, 1, 0, 0, True)]


def test_the_end_of_a_running_proxys_log_is_said_to_be_missing(read):
    log = busy(stops=False)
    log.reset(320, 330)
    (load,) = read(log).top
    assert load.tables["client"].total.calls == 550 and "leaves out the end of the log" in load.notes[0]


def old(log_calls=False):
    """Two connections that close, and one that stays open."""
    log = Log(log_calls=log_calls)
    for conn in (1, 2, 3):
        log.opened(conn, conn)
        for number in range(10 if log_calls else 0):
            log.call(10 + number, 10.5 + number, RANGE, conn=conn, user_agent="app")
        log.call(20 + conn, 21 + conn, RANGE, status="UNAVAILABLE", conn=conn, user_agent="app")
        if conn < 3:
            log.closed(30 + conn, conn=conn, calls=11, age_s=30, client_bytes=500, user_agent="app")
    return log


def test_a_log_of_the_first_release_gives_what_it_holds(read):
    (load,) = read(old()).top
    assert cells(load, "client", "calls", "errors", "request_bytes", "estimate") == [
        ("10.0.0.9 (app)", 23, 3, 1020, True)
    ]
    assert cells(load, "method", "calls", "estimate") == [(RANGE, 3, True)]
    assert "only the calls that did not end well" in load.notes[0] and "watches are not counted" in load.notes[1]
    (load,) = read(old(), window=(1.5, 40)).top
    assert cells(load, "client", "calls", "errors") == [("10.0.0.9 (app)", 13, 3)]
    (load,) = read(old(log_calls=True)).top
    assert cells(load, "client", "calls", "errors", "time_s", "estimate") == [("10.0.0.9 (app)", 33, 3, 18, False)]
    (load,) = read(VERSION_1 / "front.log").top
    assert load.tables["client"].total.calls == 16


@pytest.mark.parametrize("make", [busy, old, lambda: old(log_calls=True)], ids=["loads", "closes", "calls"])
@pytest.mark.parametrize("in_one_file", [False, True])
def test_copies_of_a_log_count_once(read, make, in_one_file):
    lines = make().lines()
    (wanted,) = read(b"".join(lines)).top
    for copies in ([lines, lines], [lines[:-2], lines], [lines[:-1], lines[3:]], [lines[:6], lines[5:]]):
        files = [b"".join(copy) for copy in copies]
        (load,) = read(*([b"".join(files)] if in_one_file else files)).top
        assert [top.rows for top in load.tables.values()] == [top.rows for top in wanted.tables.values()]


def test_two_proxies_on_one_path_are_never_added_up(read):
    front, back = two_sides(skew=97, log_calls=True)
    timed_out(front, back, 2)
    (load,) = read(back, front).top
    assert (load.seen_by, load.tables["client"].total.calls) == (["front"], 9) and "lies behind front" in load.notes[-1]
    back.call(30, 31, RANGE, sizes=(10, 10**7), client="10.0.0.66:1")
    assert [load.seen_by for load in read(back, front).top] == [["front"], ["back"]]


def test_proxies_that_may_lie_on_one_path_keep_their_own_tables(read):
    loads = read(busy("front"), busy("back", skew=0.1)).top
    assert [(load.seen_by, load.tables["client"].total.calls) for load in loads] == [(["front"], 550), (["back"], 550)]
    assert "are not added up" in loads[0].notes[0]


@pytest.mark.parametrize("names", ["ab", "aa"])
def test_replicas_are_added_up(read, names):
    (load,) = read(*(busy(name, upstream="127.0.0.1:2379", skew=at / 10) for at, name in enumerate(names))).top
    assert cells(load, "client", "calls", "watches") == [("10.0.0.2", 100, 0), ("10.0.0.1", 1000, 10)]


@pytest.mark.parametrize("name", ["mesh/defect-front", "mesh/fixed-front", "consul/subscribe-healthy-191"])
def test_a_captures_calls_give_what_its_load_events_do(read, name):
    capture, logged = pcap(segments(recordings.load(name).steps)), []
    (load,) = read(capture, log_calls=True, on_captured=logged.append).top
    (recounted,) = read(b"\n".join(events.encode(event) for event in logged if event.event != "load")).top
    assert load.tables["method"].rows
    if any(event.event == "call" and event.status == "OK" for event in logged):
        names = ("calls", "errors", "request_bytes", "response_bytes")
        assert sorted(cells(recounted, "method", *names)) == sorted(cells(load, "method", *names))
    assert [one.tables["client"].rows for one in read(capture, capture).top] == [load.tables["client"].rows]


def test_a_long_capture_is_cut_exactly_and_shows_prefixes_only_when_asked(read):
    steps = recordings.load("mesh/defect-front").steps
    capture, logged = pcap(segments([replace(step, time=step.time * 20) for step in steps])), []
    (load,) = read(capture, log_calls=True, on_captured=logged.append).top
    assert sum(event.event == "load" for event in logged) > 2 and load.tables["prefix"].rows == []
    calls = [event for event in logged if event.event == "call" and event.ended != "unseen"]
    for window in ((40, 200), (0, 100), (100, 9000)):
        since, until = (events.timestamp(START + at) for at in window)
        counted = sum(load.tables["method"].total.calls for load in read(capture, window=window).top)
        assert counted == sum(since <= call.time <= until for call in calls)
    assert read(capture, key_depth=1).top[0].tables["prefix"].total.calls == len(calls)


def test_any_number_of_clients_takes_bounded_memory_and_the_total_stays_true(read):
    log = Log()
    for minute in range(200):
        rows = [load_row(f"10.{minute}.0.{number}", 1, 10) for number in range(49)]
        log.load(minute * 60, minute * 60 + 60, [load_row("10.9.9.9", 50, 10), *rows])
    content = b"".join(log.lines())
    tracemalloc.start()
    try:
        (load,) = read(content).top
        assert tracemalloc.get_traced_memory()[1] < 6 << 20
    finally:
        tracemalloc.stop()
    top = load.tables["client"]
    assert (top.rows[0].name, top.rows[0].calls, top.rows[0].estimate) == ("10.9.9.9", 10_000, False)
    assert top.rows[1].estimate and top.total.calls == top.other.calls + sum(row.calls for row in top.rows) == 19_800


def test_odd_numbers_and_texts_in_a_load_are_only_drawn(read):
    log = Log()
    for minute in range(3):
        log.load(0, 60 + minute, [load_row("\x1b[2J" + "x" * 5000, 10**400, -5, time_s=1.7e308)]).since = "never"
    log.closed(70, calls=10**30, age_s=1e308, client_bytes=-1)
    text = Renderer(read(log), False, 120).text()
    assert "\x1b" not in text and r"\x1b[2J" in text and len(text) < 2000
