"""Each proxy, configured for the job. The peers keep no log or metrics; h2scope runs as shipped, with both."""

import itertools
import json
from pathlib import Path

from bench.settings import Invalid, Settings
from tests.support.cli import RunningProxy
from tests.support.etcd import Etcd
from tests.support.hops import HAProxy, Nghttpx, Nginx

MIB = 1 << 20
_serial = itertools.count()


def h2scope(settings: Settings, etcd: Etcd, *flags: object) -> RunningProxy:
    if tls := etcd.tls:
        flags += (f"--listen-cert={tls.cert}", f"--listen-key={tls.key}", f"--cacert={tls.ca}")
    return _logging(settings, "--upstream", etcd.url, *flags)


def h2scope_with_listeners(settings: Settings, **upstreams: Etcd) -> RunningProxy:
    listeners = [{"name": name, "listen": "127.0.0.1:0", "upstream": etcd.url} for name, etcd in upstreams.items()]
    return h2scope_with_config(settings, listeners)


def h2scope_with_config(settings: Settings, listeners: list[dict[str, str]]) -> RunningProxy:
    return _logging(settings, "--config", _json_file(settings, {"listeners": listeners}))


def h2scope_with_rules(settings: Settings, etcd: Etcd) -> RunningProxy:
    """A hundred rules that the load never meets, a fifth of them with no method to rule them out early."""
    reset = {"rst_stream": {"code": "CANCEL"}}
    kinds = [
        lambda n: {"match": {"method": f"/other.Service/Method{n}"}},
        lambda n: {"match": {"method": f"/other{n}.*/*"}, "at": "response"},
        lambda n: {"match": {"method": "/etcdserverpb.Watch/Watch"}, "at": {"idle": f"{60 + n}s"}},
        lambda n: {"match": {"method": "/etcdserverpb.KV/Put", "key": f"/other/{n}"}, "at": "request_message"},
        lambda n: {"match": {"headers": {"x-fault": f"number-{n}"}}},
    ]
    rules = [{"name": f"unused-{n}", **kinds[n % len(kinds)](n), "do": reset} for n in range(100)]
    return h2scope(settings, etcd, "--rules", _json_file(settings, {"rules": rules}))


def _json_file(settings: Settings, content: object) -> Path:
    path = settings.scratch / f"file-{next(_serial)}.json"
    path.write_text(json.dumps(content))
    return path


def _logging(settings: Settings, *args: object) -> RunningProxy:
    log = settings.scratch / f"events-{next(_serial)}.jsonl"
    return RunningProxy(*args, "--log", log, executable=settings.executable)


def check_inspected(proxy: RunningProxy, calls: int = 0) -> None:
    """A proxy that went blind would be fast for the wrong reason."""
    for kind in ("inspection_lost", "limit", "internal_error", "fault"):
        if events := proxy.events(kind):
            raise Invalid(f"h2scope logged {events[0]}")
    counted = proxy.metrics().value("h2scope_calls_total", grpc_code="OK")
    if counted < calls:
        raise Invalid(f"h2scope counted {counted:.0f} good calls of {calls}")


# `bulk` buys larger buffers and windows, which help with large responses and cost time with small ones.


def haproxy(etcd: Etcd, bulk: bool) -> HAProxy:
    tuning = ["tune.h2.max-concurrent-streams 1000"]
    if bulk:
        # Only the window: with a larger tune.bufsize, HAProxy 2.6 fails some of these calls.
        tuning.append(f"tune.h2.initial-window-size {MIB}")
    sides = {}
    if tls := etcd.tls:
        sides = {"bind": f"ssl crt {tls.bundle} alpn h2", "server": f"ssl ca-file {tls.ca} alpn h2"}
    return HAProxy(etcd.address, settings="http-reuse always", tuning="\n".join(tuning), **sides)


def nghttpx(etcd: Etcd, bulk: bool) -> Nghttpx:
    flags = ["--frontend-http2-max-concurrent-streams=1000", "--no-via", "--no-add-x-forwarded-proto"]
    flags += ["--frontend-http2-read-timeout=1h", "--backend-read-timeout=1h"]
    if bulk:
        flags += ["--backend-http2-window-size=4M", "--backend-response-buffer=1M"]
    if tls := etcd.tls:
        return Nghttpx(etcd.address, *flags, f"--cacert={tls.ca}", backend="proto=h2;tls;sni=localhost", tls=tls)
    return Nghttpx(etcd.address, *flags)


def nginx(etcd: Etcd, bulk: bool) -> Nginx:
    # nginx takes one upstream connection for each open stream, so it needs a pool as large as the load.
    forever = "keepalive_requests 1000000000; keepalive_timeout 1h;"
    http = f"upstream etcd {{ server {etcd.address}; keepalive 256; {forever} }} {forever}"
    http += "http2_max_concurrent_streams 1000; grpc_read_timeout 1h; grpc_send_timeout 1h; client_body_timeout 1h;"
    if bulk:
        http += "grpc_buffer_size 256k; http2_chunk_size 16k;"
    return Nginx("grpcs://etcd" if etcd.tls else "etcd", http=http, tls=etcd.tls)


PEER_FACTORIES = {"haproxy": haproxy, "nghttpx": nghttpx, "nginx": nginx}
