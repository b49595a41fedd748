"""Helpers for the tests that put `h2scope run` in front of real etcd."""

import json

import grpc
import pytest

from tests.support.cli import h2scope
from tests.support.waiting import wait_until


def fails(call, *args, **options):
    """The `grpc.RpcError` that the call must raise."""
    with pytest.raises(grpc.RpcError) as caught:
        call(*args, **options)
    return caught.value


def finding(proxy, kind, timeout=60, **fields):
    """The latest state of the first finding of this kind that has had these fields."""
    first = proxy.wait_for("finding", timeout, kind=kind, **fields)
    return proxy.findings(id=first["id"])[0]


def alarms(proxy):
    """The kinds of all findings above `info` so far. It asks the proxy, since a finding is not rewritten at once."""
    current = proxy.api("/api/findings")["findings"]
    return {found["kind"] for found in (*current, *proxy.events("finding")) if found["severity"] != "info"}


def probe(address, *flags):
    """The exit status of `h2scope probe`, and its findings by kind."""
    result = h2scope("probe", address, "--json", *flags)
    return result.returncode, {found["kind"]: found for found in json.loads(result.stdout)["findings"]}


def words(found):
    return "\n".join([found["summary"], *found["evidence"], found["advice"]])


def one_listener_a_member(run_proxy, directory, cluster, *flags):
    listeners = [{"name": member.name, "listen": "127.0.0.1:0", "upstream": member.address} for member in cluster]
    config = directory / "h2scope.yaml"
    config.write_text(json.dumps({"listeners": listeners}))
    return run_proxy("--config", config, *flags)


def wait_for_no_leader(member):
    wait_until(lambda: not member.status().get("leader"), what="the member to miss its leader", interval=0.2)
