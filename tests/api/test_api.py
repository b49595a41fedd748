import asyncio
import sys
import threading

import pytest

from h2scope import api, events, testing
from h2scope.api import ConfigError, EventTimeout, Proxy
from h2scope.connection import scanner
from tests.support import net, programs
from tests.support.cli import EXECUTABLE, h2scope
from tests.support.grpc_client import Client
from tests.support.grpc_service import ECHO
from tests.support.process import Process
from tests.support.waiting import wait_until


def test_the_public_names():
    assert api.__all__ == ["ConfigError", "EventTimeout", "Proxy", "Rule", "describe"]
    assert testing.__all__ == [
        "ProxyFactory", "h2scope_proxy", "h2scope_proxy_class", "h2scope_proxy_module", "h2scope_proxy_session",
    ]  # fmt: skip


def test_rules_and_events_from_synchronous_code(service):
    with Proxy(service.address) as proxy, Client(proxy.address) as client:
        rule = proxy.add_rule(match={"method": ECHO}, times=2, for_="1m", do={"rst_stream": {"code": "cancel"}})
        codes = [client.channel.unary_unary(ECHO).future(b"").code().name for _ in range(3)]
        assert (codes, rule.matched, rule.fired) == (["CANCELLED", "CANCELLED", "OK"], 3, 2)
        second = proxy.wait_for(events.RstStream, nth=2, code="CANCEL", age_s=lambda age: age < 10)
        assert (second.stream, second.rule) == (3, rule.name)
        assert all(finding.injected for finding in proxy.findings())
        proxy.remove_rule(rule)
        with pytest.raises(EventTimeout, match=r"(?s)found 0 of 1 goaway.*RST_STREAM"):
            proxy.wait_for("goaway", timeout=0.05)
    assert len(proxy.events("rst_stream", **{"from": "proxy"})) == 2
    assert not net.is_listening(proxy.address)


def test_mistakes_are_errors_and_not_silence(service):
    with pytest.raises(ConfigError, match="did you mean 'log_calls'"):
        Proxy(service.address, log_call=True)
    with Proxy(service.address) as proxy:
        with pytest.raises(ValueError, match="did you mean 'rst_stream'"):
            proxy.events("rst_steam")
        with pytest.raises(ValueError, match="did you mean 'code'"):
            proxy.events(events.Goaway, cod="CANCEL")
        with pytest.raises(ConfigError, match="waits for a rule named 'nobody'"):
            proxy.add_rule(after={"rule": "nobody"}, do="close")
        with pytest.raises(ConfigError, match="already in use"):
            Proxy(service.address, listen=proxy.address).start()


def test_a_users_test_fails_if_its_rule_never_fired(service, tmp_path):
    (tmp_path / "test_theirs.py").write_text(f"""
import socket

def test_forgotten(h2scope_proxy):
    h2scope_proxy("{service.address}").add_rule(name="typo", match={{"method": "/no/Such"}}, do="goaway")

def test_optional(h2scope_proxy):
    h2scope_proxy("{service.address}").add_rule(do="goaway", optional=True)

def test_fired(h2scope_proxy):
    proxy = h2scope_proxy("{service.address}")
    proxy.add_rule(at="connect", do="close")
    assert socket.create_connection(("127.0.0.1", proxy.port)).recv(1) == b""
""")
    output = programs.run(sys.executable, "-m", "pytest", "-q", tmp_path, f"--rootdir={tmp_path}", check=False).stdout
    assert "1 failed, 2 passed" in output and "the rule 'typo' never fired" in output


def test_the_demo_shows_its_four_failures():
    programs.need_peer("grpcio")
    demo = h2scope("demo", check=True)
    for shown in ("RST_STREAM", "too_many_pings", "rule mesh-reset", "tls-to-plaintext", "h2scope run --listen"):
        assert shown in demo.stdout
    assert demo.stdout.count("The client says") == 4 and demo.stderr == ""


def test_the_demo_can_keep_serving(start):
    programs.need_peer("grpcio")
    admin = net.free_address()
    demo = start(Process([EXECUTABLE, "demo", "--serve", "--admin", admin]))
    wait_until(
        lambda: (
            'grpc_method="Get",grpc_service="demo.Prices",listener="default"} 2' in net.request(admin, "/metrics").text
        ),
        60,
        ignoring=(OSError,),
    )
    assert "<title>" in net.request(admin, "/").text
    assert demo.stop() == 0


@pytest.mark.parametrize("command", ["", "run", "demo", "probe", "explain", "rules", "schema", "completion"])
def test_help_has_examples_and_loads_no_heavy_module(command):
    result = h2scope(*command.split(), "--help", check=True, env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "Example" in result.stdout and "click" in imported
    assert not imported & {"trio", "grpc", "cryptography", "yaml"}


def test_the_version_the_ready_event_and_the_metrics_agree_on_the_build(run_proxy):
    compiled = not scanner.__file__.endswith(".py")
    proxy = run_proxy("--upstream", "127.0.0.1:1")
    version, build = proxy.ready["version"], "compiled" if compiled else "uncompiled"
    assert h2scope("--version", check=True).stdout == f"h2scope {version} ({build})\n"
    assert proxy.ready["compiled"] is compiled
    labels = f'compiled="{str(compiled).lower()}",version="{version}"'
    assert f"h2scope_build_info{{{labels}}} 1.0" in net.request(proxy.admin, "/metrics").text


def test_completion():
    assert "_H2SCOPE_COMPLETE" in h2scope("completion", "bash", check=True).stdout
    typing = {"_H2SCOPE_COMPLETE": "bash_complete", "COMP_WORDS": "h2scope run --listen-ce", "COMP_CWORD": "2"}
    assert h2scope(env=typing).stdout.split() == ["plain,--listen-cert"]


def test_a_shared_proxy_keeps_its_tests_apart_and_a_failure_shows_its_events(service, tmp_path):
    (tmp_path / "test_theirs.py").write_text(f"""
import socket
import pytest

@pytest.fixture(scope="module")
def proxy(h2scope_proxy_module):
    proxy = h2scope_proxy_module("{service.address}")
    proxy.add_rule(name="for-all", match={{"method": "/no/Such"}}, do="goaway")
    return proxy

@pytest.fixture
def cutting(proxy):
    return proxy.add_rule(name="cut", at="connect", do="close")

def test_fails(proxy, cutting):
    socket.create_connection(("127.0.0.1", proxy.port)).recv(1)
    assert not proxy.wait_for("connection_close")

def test_starts_clean(proxy):
    assert [rule.name for rule in proxy.rules if rule.is_armed] == ["for-all"]
    assert not proxy.events()

def test_forgotten(proxy):
    proxy.add_rule(name="typo", match={{"method": "Put"}}, do="goaway")

def test_is_not_blamed_for_it(proxy):
    pass
""")
    output = programs.run(sys.executable, "-m", "pytest", "-q", tmp_path, f"--rootdir={tmp_path}", check=False).stdout
    assert "2 failed, 2 passed" in output
    assert "the rule 'typo' never fired (it matched 0 times): it cannot match a gRPC call" in output
    report = output.partition("- h2scope at 127.0.0.1:")[2].partition("test_forgotten")[0]
    assert "fault" in report.lower() and "rule cut: matched 1, fired 1" in report


def test_a_wait_in_asyncio_lets_other_tasks_run_and_can_be_cancelled(service):
    async def main(proxy):
        endless = asyncio.create_task(proxy.wait_for_async("goaway", timeout=3600))
        waiting = asyncio.create_task(proxy.wait_for_async(events.ConnectionOpen, timeout=60))
        await asyncio.sleep(0)
        _, writer = await asyncio.open_connection("127.0.0.1", proxy.port)
        assert (await waiting).conn == 1
        writer.close()
        endless.cancel()
        with pytest.raises(EventTimeout):
            await proxy.wait_for_async("goaway", timeout=0.01)

    with Proxy(service.address) as proxy:
        asyncio.run(main(proxy))
        wait_until(lambda: not any(thread.name.startswith("h2scope-wait") for thread in threading.enumerate()))
