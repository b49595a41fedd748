"""`h2scope top` and its tables: against the load's own counts, /metrics and the log."""

import json
import os
import pty
import random
from collections import Counter

import pytest

from h2scope import events
from h2scope.outputs.top import top_between, top_lines, top_of
from h2scope.state.callers import Caller
from h2scope.state.ledger import Counts, Table
from h2scope.wire.keys import key_prefix
from tests.support import net
from tests.support.cli import EXECUTABLE, h2scope
from tests.support.etcd_client import PUT, RANGE, TXN, WATCH, EtcdClient
from tests.support.etcd_live import fails
from tests.support.process import Process
from tests.support.protobuf import encode
from tests.support.scene import Scene, header
from tests.support.waiting import repeating, wait_until


def top(proxy, *options):
    return json.loads(h2scope("top", "--admin", proxy.admin, "--json", *options, check=True).stdout)


def rows(proxy, by):
    return {row["name"]: row for row in proxy.api(f"/api/top?by={by}")["rows"]}


def named(proxy, agent, **options):
    return EtcdClient(proxy.address, options=[("grpc.primary_user_agent", agent)], **options)


def counts(calls=1, size=0):
    made = Counts()
    made.calls, made.response_bytes = calls, size
    return made


def test_its_counts_are_the_loads_own_and_those_of_the_metrics_and_the_log(etcd, run_proxy, start):
    proxy = run_proxy("--upstream", etcd.address, "--key-depth", 2)
    with named(proxy, "writer/1") as writer:
        for number in range(30):
            writer.put(f"/app/{'users' if number % 3 else 'jobs'}/secret{number}", "x" * 1000)
        writer.call(TXN, {1: {3: "/app/locks/secret"}})
        fails(writer.put, "/app/jobs/secret", "x", lease=7)
    reader = start(named(proxy, "reader/1"))
    watch = start(reader.watch("/app/jobs/", b"/app/jobs0"))
    watch.send(encode({1: {1: "/app/users/secret"}}))
    watch.response()
    received = sum(len(reader.unary(RANGE, encode({1: "/app/users/", 2: "/app/users0"}))) + 5 for _ in range(20))
    reader.put("/app/jobs/secret", "x" * 5000)
    watch.changes()
    wait_until(lambda: rows(proxy, "method")[WATCH]["response_bytes"] > 5000)

    first, second = top(proxy)["rows"]
    assert (first["user_agent"][:8], first["host"], first["calls"], first["watches"]) == (
        "reader/1",
        "127.0.0.1",
        21,
        2,
    )
    assert (second["user_agent"][:8], second["calls"], second["errors"]) == ("writer/1", 32, 1)
    assert top(proxy, "--sort=errors")["rows"][0]["name"] == second["name"]
    methods, metrics = rows(proxy, "method"), proxy.metrics()
    assert (methods[RANGE]["calls"], methods[RANGE]["response_bytes"]) == (20, received)
    for method in (RANGE, PUT, TXN):
        name = method.rpartition("/")[2]
        assert methods[method]["calls"] == metrics.value("h2scope_calls_total", grpc_method=name)
        seconds = metrics.value("h2scope_call_duration_seconds_sum", grpc_method=name)
        assert methods[method]["time_s"] == pytest.approx(seconds, abs=1e-5)
    prefixes = rows(proxy, "prefix")
    assert {name: (row["calls"], row["watches"]) for name, row in prefixes.items()} == {
        "/app/users/": (40, 1),
        "/app/jobs/": (12, 1),
        "/app/locks/": (1, 0),
    }
    assert not any(row.get("estimate") for row in prefixes.values())
    assert [event["prefix"] for event in proxy.events("watch")] == ["/app/jobs/", "/app/users/"]
    assert "/app" not in net.request(proxy.admin, "/metrics").text

    assert proxy.stop() == 0
    (load,) = events.decode(proxy.lines[-1]).load
    logged = {row.name: (row.calls, row.watches) for row in load.methods.rows}
    assert logged == {RANGE: (20, 0), PUT: (32, 0), TXN: (1, 0), WATCH: (1, 2)}
    assert "secret" not in "".join(proxy.lines)


def test_a_client_is_known_by_its_certificate_and_tls_that_passes_through_by_its_bytes(etcd_mtls, certs, run_proxy):
    passing = run_proxy("--upstream", etcd_mtls.address)
    own = ["--listen-cert", certs.server.cert, "--listen-key", certs.server.key, "--listen-cacert", certs.client.ca]
    lent = ["--cacert", certs.server.ca, "--cert", certs.client.cert, "--key", certs.client.key]
    ending = run_proxy("--upstream", passing.address, *own, *lent)
    with EtcdClient(ending.address, ca=certs.server.ca, identity=certs.client) as client:
        client.put("key", "x" * 100_000)
    (row,) = top(ending)["rows"]
    assert "CN=" in row["subject"] and row["name"].startswith(row["subject"])
    wait_until(lambda: passing.api("/api/top")["total"]["request_bytes"] > 100_000)
    assert (
        list(rows(passing, "method")) == ["(not inspected)"]
        and "cannot read" in top(passing, "--by=method")["notes"][0]
    )
    assert top(ending, "--by=prefix")["rows"] == []
    assert "without --key-depth" in h2scope("top", "--admin", ending.admin, "--by=prefix").stdout


def test_consuls_routes_keys_and_blocking_queries(consul, run_proxy, start):
    proxy = run_proxy("--upstream", consul.address, "--key-depth", 1)
    for number in range(3):
        net.request(proxy.address, f"/v1/kv/my%20app/secret{number}?token=secret", "PUT", "value")
    net.request(proxy.address, "/v1/kv/secret")
    index = net.request(proxy.address, "/v1/catalog/nodes").headers["x-consul-index"]
    start(net.connect(proxy.address)).sendall(
        b"GET /v1/kv/jobs/secret?index=9%b HTTP/1.1\r\nhost: a\r\n\r\n" % index.encode()
    )
    wait_until(lambda: rows(proxy, "method")["/v1/kv"]["watches"] == 1)
    assert {name: row["calls"] for name, row in rows(proxy, "method").items()} == {"/v1/kv": 4, "/v1/catalog/nodes": 1}
    assert {name: row["calls"] for name, row in rows(proxy, "prefix").items()} == {
        "my app/": 3,
        "(no prefix)": 2,
        "jobs/": 0,
    }


def test_with_for_only_that_time_counts_and_a_terminal_keeps_refreshing(etcd, run_proxy, start):
    proxy = run_proxy("--upstream", etcd.address)
    start(named(proxy, "earlier/1")).put("key", "x" * 1_000_000)
    client = start(named(proxy, "now/1"))
    screen, terminal = pty.openpty()
    with repeating(lambda: client.get("other"), 0.01), open(screen, "rb", buffering=0) as tty:
        (row,) = top(proxy, "--for", "1s")["rows"]
        assert row["user_agent"].startswith("now/1") and row["calls"] > 0
        start(Process([EXECUTABLE, "top", "--admin", proxy.admin], output=terminal, env={"COLUMNS": "200"}))
        os.close(terminal)
        shown = b""
        while not (b"CALLS/S" in shown and shown.endswith(b"\x1b[J")):
            shown += tty.read(4096)
    latest = shown.split(b"\x1b[H")[-1]
    assert latest.index(b"now/1") < latest.index(b"earlier/1")


@pytest.mark.parametrize(
    ("key", "depth", "prefix"),
    [
        (b"/registry/pods/default/web", 2, "/registry/pods/"),
        (b"/registry/pods/default/web", 0, ""),
        (b"/registry/pods/default/web", 9, "/registry/pods/default/"),
        (b"/registry/health", 2, "/registry/"),
        (b"service/web/leader", 1, "service/"),
        (b"compact_rev_key", 2, ""),
        (b"/\xff\x1b/key", 1, "/\\xff\x1b/"),
    ],
)
def test_a_prefix_never_has_the_keys_own_name(key, depth, prefix):
    assert key_prefix(key, depth) == prefix


def test_a_full_table_keeps_its_heavy_rows_and_its_sum_and_marks_what_may_be_short():
    rng, table, true = random.Random(1), Table(100), Counter()
    for step in range(50_000):
        heavy = ["early", "late"][: 1 + (step > 25_000)]
        key = rng.choice(heavy) if rng.random() < 0.1 else f"key {rng.randrange(20_000)}"
        true[key] += 1
        table.add(key, counts())
        assert len(table.rows) <= 100
    shown = top_of([table], "prefix", "", "")
    assert [(row.name, row.estimate) for row in shown.rows[:2]] == [("early", False), ("late", True)]
    assert all(row.calls == true[row.name] or (row.estimate and row.calls < true[row.name]) for row in shown.rows)
    assert shown.total.calls == 50_000 == shown.other.calls + sum(row.calls for row in shown.rows)
    assert "~ late" in "\n".join(top_lines(shown, 100, 5))

    for step in range(1000):
        table.add("early" if step % 2 else f"new {step}", counts())
    added = top_between(shown, top_of([table], "prefix", "", ""))
    assert (added.rows[0].name, added.rows[0].calls, added.total.calls) == ("early", 500, 1000)


def test_any_number_of_clients_and_keys_takes_bounded_memory():
    scene = Scene(key_depth=1, top_rows=50)
    wire = scene.dial()
    for number in range(1500):
        wire.start(RANGE, **{"user-agent": f"a{number}"}).ask({1: f"/{number}/key"}, end=True).answer(header()).finish()
    for by in ("client", "prefix"):
        whole = top_of([ledger.table(by) for ledger in scene.scope.usage.ledgers(None)], by, "", "")
        assert len(whole.rows) <= 50 and whole.total.calls == 1500


def test_load_events_cover_each_call_once_and_an_idle_proxy_writes_none():
    scene = Scene()
    wire = scene.dial()
    for second in range(300):
        if second < 100:
            wire.read()
        scene.wait(1)
        scene.scope.log_load(scene.now)
    scene.dispatch()
    first, second = scene.events("load")
    assert [load.clients.rows[0].calls for load in (first, second)] == [60, 40] and second.since == first.time


def test_text_from_the_wire_stays_text():
    table = Table(10)
    table.add(Caller("", "10.0.0.1", "\x1b[2J\nforged"), counts())
    _, line = top_lines(top_of([table], "client", "", ""), 200, 10)
    assert line.endswith("10.0.0.1 (\\x1b[2J\\nforged)")
