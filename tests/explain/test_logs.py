import gzip
import json
import random

import pytest

from h2scope import events
from h2scope.config.errors import ConfigError
from h2scope.explain import memory, sources
from h2scope.explain.logs import LONGEST_LINE, LogStats, read_events
from tests.support.logs import Log

STAMP = b"2027-01-15T08:00:00.123456789Z"


def sample():
    log = Log()
    log.opened(1)
    log.reset(1, 2, message="größer {als} erlaubt")
    log.closed(3)
    return log


EVENTS, LINES = sample().events, sample().lines()
PLAIN = b"".join(LINES)
OBJECTS = [json.loads(line) for line in LINES]


def prefixed(prefix):
    return b"".join(prefix + line for line in LINES)


FORMS = {
    "plain": PLAIN,
    "no final newline": PLAIN.rstrip(),
    "blank lines": PLAIN.replace(b"\n", b"\n\n  \n"),
    "crlf": PLAIN.replace(b"\n", b"\r\n"),
    "cr": PLAIN.replace(b"\n", b"\r"),
    "bom": PLAIN.decode().encode("utf-8-sig"),
    "utf-16": PLAIN.decode().replace("\n", "\r\n").encode("utf-16"),
    "utf-16-le": PLAIN.decode().encode("utf-16-le"),
    "utf-16-be": PLAIN.decode().encode("utf-16-be"),
    "gzip": gzip.compress(PLAIN),
    "gzip members": b"".join(gzip.compress(line) for line in LINES) + bytes(40),
    "kubectl prefix": prefixed(b"[pod/etcd-0/h2scope] "),
    "kubectl prefix and timestamps": prefixed(b"[pod/etcd-0/h2scope] " + STAMP + b" "),
    "compose, coloured": prefixed(b"\x1b[36mh2scope-1  | \x1b[0m"),
    "journalctl": prefixed(b"Jan 15 08:00:00 node1 h2scope[812]: "),
    "journalctl json": b"".join(json.dumps({"MESSAGE": line.decode().strip()}).encode() + b"\n" for line in LINES),
    "docker": b"".join(json.dumps({"log": line.decode(), "stream": "stdout"}).encode() + b"\n" for line in LINES),
    "containerd, split": b"".join(
        STAMP + b" stdout P " + line[:50] + b"\n" + STAMP + b" stdout F " + line[50:] for line in LINES
    ),
    "jq": "".join(json.dumps(item, indent=2) + "\n" for item in OBJECTS).encode(),
    "jq -s": json.dumps(OBJECTS, indent=2).encode(),
    "jq -sc": json.dumps(OBJECTS).encode(),
    "sorted keys": "".join(json.dumps(item, sort_keys=True) + "\n" for item in OBJECTS).encode(),
    "newer fields": "".join(json.dumps(item | {"new": {"a": [1]}}) + "\n" for item in OBJECTS).encode(),
}


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "log"
        path.write_bytes(content)
        stats = LogStats()
        return list(read_events(str(path), stats)), stats

    return read


@pytest.mark.parametrize("chunk_size", [1, 7, sources.CHUNK_SIZE])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_events(read, monkeypatch, form, chunk_size):
    monkeypatch.setattr(sources, "CHUNK_SIZE", chunk_size)
    assert read(FORMS[form]) == (EVENTS, LogStats(events=len(EVENTS)))


def test_a_cut_last_line_is_told_from_a_broken_one(read):
    found, stats = read(PLAIN[:-20])
    assert found == EVENTS[:-1]
    assert (stats.last_line_cut, stats.unreadable, stats.broken) == (True, 1, 0)


def test_other_lines_are_counted(read):
    noise = b'Defaulted container "h2scope"\n{"level":"info"}\n\xff\xfe\n' + LINES[1][:40] + b"\n"
    found, stats = read(LINES[0] + noise + b"".join(LINES[1:]))
    assert found == EVENTS
    assert (stats.unreadable, stats.broken, stats.first_unreadable_line) == (4, 1, 2)


def test_the_event_appended_to_a_cut_line_is_read(read):
    found, stats = read(LINES[1][:40] + PLAIN)
    assert (found, stats.broken) == (EVENTS, 1)


def test_newer_kinds_and_formats_are_not_damage(read):
    newer = [OBJECTS[1] | {"event": "novelty"}, OBJECTS[1] | {"v": 2, "client": {"host": "a"}}]
    found, stats = read(PLAIN + "".join(json.dumps(item) + "\n" for item in newer).encode())
    assert (found, stats.unknown, stats.unreadable) == (EVENTS, 2, 0)


@pytest.mark.parametrize("time", ["", "yesterday", "0001-01-01T00:00:00+23:00", "9999-12-31T23:59:59Z"])
def test_an_event_without_a_usable_time_is_unreadable(read, time):
    found, stats = read(json.dumps(OBJECTS[1] | {"time": time}).encode() + b"\n")
    assert (found, stats.broken) == ([], 1)


def test_text_saved_in_another_code_page_keeps_its_event(read):
    found, _ = read(PLAIN.decode().encode("cp1252"))
    assert [event.event for event in found] == [event.event for event in EVENTS]


def test_endless_and_deep_lines_cost_only_themselves(read):
    deep = b'{"event":"ready","x":' + b"[" * 100_000 + b"\n"
    found, stats = read(b"x" * (5 * LONGEST_LINE) + b"\n" + deep + PLAIN)
    assert (found, stats.unreadable) == (EVENTS, 2)


def test_cut_gzip_gives_what_precedes_the_cut(read):
    packed = gzip.compress(PLAIN * 2000)
    found, stats = read(packed[: len(packed) // 2])
    assert len(found) > 500 * len(EVENTS)
    assert stats.damage == "its gzip data is cut short"


def test_files_that_cannot_be_read_are_one_line(tmp_path, read):
    with pytest.raises(ConfigError, match=r"cannot read .*absent: No such file"):
        read_events(str(tmp_path / "absent"))
    with pytest.raises(ConfigError, match="Is a directory"):
        read_events(str(tmp_path))
    with pytest.raises(ConfigError, match="zstd -dc"):
        read(b"\x28\xb5\x2f\xfd" + bytes(20))


@pytest.mark.parametrize("form", FORMS)
def test_damage_never_raises(read, form):
    rng = random.Random(form)
    for _ in range(30):
        content = bytearray(FORMS[form])
        for _ in range(rng.randint(1, 8)):
            at = rng.randrange(len(content))
            content[at : at + rng.randint(0, 9)] = rng.randbytes(rng.randint(0, 4))
        found, stats = read(bytes(content))
        assert stats.events == len(found) <= len(EVENTS)
        assert all(events.decode(events.encode(event)) == event for event in found)


def test_lines_that_cannot_hold_an_event_are_counted_without_being_parsed(read, monkeypatch):
    tried, decode = [], events.decode
    monkeypatch.setattr(sources, "CHUNK_SIZE", 4096)
    monkeypatch.setattr(events, "decode", lambda line: tried.append(line) or decode(line))
    found, stats = read(gzip.compress(b"\n" * 500_000 + b"x\n\n" * 500_000 + PLAIN))
    assert (found, stats.unreadable, stats.first_unreadable_line) == (EVENTS, 500_000, 500_001)
    assert len(tried) < 10_000


def test_the_memory_mark_falls_again_when_memory_is_given_back(monkeypatch):
    sizes = iter([0, 1 << 30, 0, 1 << 29])
    monkeypatch.setattr(memory, "_resident_bytes", lambda: next(sizes))
    gauge = memory.MemoryGauge()
    assert gauge.is_over()
    gauge.relieved()
    assert gauge.is_over()
