"""Fixtures for the peers in tests/support, and the rule for a peer that is missing."""

import contextlib
import gc
import os
import random
from collections import Counter

import pytest

from tests.support import expected, parity
from tests.support.certs import Certs
from tests.support.cli import RunningProxy
from tests.support.consul import Consul
from tests.support.etcd import Cluster, Etcd
from tests.support.etcd_users import uses_etcd
from tests.support.grpc_client import Client
from tests.support.grpc_service import Service
from tests.support.playback import Playback
from tests.support.programs import MissingPeer
from tests.support.retelling import findings_of, retell
from tests.support.watched import Watched


def _skip_without_peer():
    try:
        return (yield)
    except (MissingPeer, ExceptionGroup) as error:
        missing = error.exceptions[0] if isinstance(error, ExceptionGroup) else error  # as a trio test raises it
        is_needed = os.environ.get("CI", "").lower() in ("1", "true") and not os.environ.get("NO_PEERS")
        if is_needed or not isinstance(missing, MissingPeer):
            raise
        pytest.skip(str(missing))


def pytest_configure(config):
    config.addinivalue_line("markers", "capture_differs(why): a capture of this case cannot give the proxy's causes")


def pytest_terminal_summary(terminalreporter):
    reports = [report for own in terminalreporter.stats.values() for report in own if hasattr(report, "when")]
    noted = [one for report in reports if report.when == "teardown" for one in report.user_properties]
    for result, count in Counter(result for name, result in noted if name == "capture").most_common():
        terminalreporter.write_line(f"from a capture, {count}: {result}")


def pytest_itemcollected(item):
    if uses_etcd(item):
        item.add_marker("etcd")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup():
    return (yield from _skip_without_peer())


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        yield from _skip_without_peer()
        if item.get_closest_marker("scene") and not item.get_closest_marker("hypothesis"):
            scenes = list(Playback.made)
            expected.check(item, scenes)
            for scene in (scene for scene in scenes if scene.events("finding")):
                assert findings_of(retell(scene, random.Random(item.name))) == findings_of(scene), "on being retold"
    finally:
        Playback.made.clear()


@contextlib.contextmanager
def _no_full_collections():
    """Late in a run one takes over a second, and a proxy in this process rightly reports that it stood still."""
    usual = gc.get_threshold()
    gc.set_threshold(*usual[:2], 1 << 30)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


@pytest.fixture
def start():
    """`start(Nginx(etcd.address))` enters any peer or client, and leaves it when the test ends."""
    with _no_full_collections(), contextlib.ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def run_proxy(start):
    """`run_proxy("--upstream", etcd.address)` gives a `RunningProxy`."""

    def run(*args, **options):
        proxy = start(RunningProxy(*args, **options))
        start(parity.compared(proxy, args[args.index("--keylog") + 1] if "--keylog" in args else None))
        return proxy

    return run


@pytest.fixture(scope="session")
def certs(tmp_path_factory):
    return Certs(tmp_path_factory.mktemp("certs"))


@pytest.fixture
def etcd(start):
    return start(Etcd())


@pytest.fixture
def etcd_tls(start, certs):
    return start(Etcd(tls=certs.server))


@pytest.fixture
def etcd_mtls(start, certs):
    return start(Etcd(tls=certs.server, mutual=True))


@pytest.fixture
def etcd_cluster(start):
    return start(Cluster(3))


@pytest.fixture
def consul(start):
    return start(Consul())


@pytest.fixture
def service(start):
    return start(Service())


@pytest.fixture
def watch(start, tmp_path_factory):
    """`watch(upstream, rules=[...], **options)` gives a `Watched` proxy."""

    def run(upstream, rules=(), **options):
        if parity.current and str(upstream).startswith("https://"):
            options.setdefault("keylog", tmp_path_factory.mktemp("parity") / "keys")
        proxy = start(Watched(upstream, **options))
        start(parity.compared(proxy, options.get("keylog")))
        for rule in rules:
            proxy.add_rule(rule)
        return proxy

    return run


@pytest.fixture
def through(start, watch):
    """Likewise, with a plaintext grpcio client of it."""

    def connect(*args, options=(), **others):
        proxy = watch(*args, **others)
        return proxy, start(Client(proxy.address, options=options))

    return connect
