"""Everything that a release has offered is still there. surface.txt lists it; add to that file at each release."""

import inspect
import re
from pathlib import Path

import click
import msgspec
import pytest

from h2scope import api, events, testing
from h2scope.builtin import CATALOGUE
from h2scope.cli.main import group
from h2scope.config.rules import scenario_names
from h2scope.config.schema import config_schema, rule_file_schema
from tests.support import net
from tests.support.etcd_client import RANGE
from tests.support.grpc_client import Client
from tests.support.protobuf import encode
from tests.support.watched import fails

RELEASED = (Path(__file__).parent / "surface.txt").read_text().splitlines()


def commands(command=group, path="h2scope"):
    yield f"command {path}"
    for parameter in command.params:
        yield from (f"flag {path} {name}" for name in parameter.opts if name.startswith("-"))
    for name in command.list_commands(None) if isinstance(command, click.Group) else ():
        yield from commands(command.get_command(None, name), f"{path} {name}")


def python_names():
    for module in (api, testing, events):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            yield from signature(path, value)
            if isinstance(value, type) and not issubclass(value, msgspec.Struct):
                for member in (name for name in vars(value) if not name.startswith("_") or name == "__call__"):
                    yield from signature(f"{path}.{member}", getattr(value, member))


def signature(path, value):
    """Each argument by itself, with its place and default, so that new ones can be added."""
    yield f"python {path}"
    if inspect.isfunction(value) or inspect.isfunction(
        vars(value).get("__init__") if isinstance(value, type) else None
    ):
        for place, parameter in enumerate(inspect.signature(value).parameters.values()):
            at = f" at {place}" if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD else ""
            yield f"python {path}({parameter.replace(annotation=parameter.empty)}){at}"


def event_fields():
    for kind in (getattr(events, name) for name in events.__all__):
        for field in msgspec.structs.fields(kind) if isinstance(kind, type) else ():
            default = field.default_factory() if field.default_factory is not msgspec.NODEFAULT else field.default
            tag = kind.__struct_config__.tag or kind.__name__
            yield f"field {tag}.{field.encode_name}" + ("" if field.required else f" = {default!r}")


def file_keys():
    def keys(path, schema):
        for name, inner in schema.get("properties", {}).items():
            yield f"key {path}.{name}"
            yield from keys(f"{path}.{name}", inner)
        for inner in [*schema.get("anyOf", []), *filter(None, [schema.get("items")])]:
            yield from keys(path, inner)

    yield from keys("config", config_schema())
    yield from keys("rules", rule_file_schema())
    for fault, schema in rule_file_schema()["$defs"].items():
        yield from keys(fault, schema)
    yield from (f"scenario {name}" for name in scenario_names())


def kinds():
    return {f"kind {cause.kind.name}" for cause in CATALOGUE.rows.causes}


def metrics(admin):
    text = net.request(admin, "/metrics").text
    for name, kind in re.findall(r"^# TYPE (\S+) (\S+)", text, re.MULTILINE):
        yield f"metric {name} {kind}"
    for name, labels in re.findall(r"^(\w+)\{(.*)\}", text, re.MULTILINE):
        yield from (f"label {name} {label}" for label in re.findall(r'(\w+)="', labels))


def routes(admin):
    for line in (line for line in RELEASED if line.startswith("route ")):
        _, method, path = line.split()
        # HEAD, since the answer to a GET can be endless.
        answer = net.request(admin, path, "HEAD" if path == "/api/events" else method, "")
        if (
            answer.status != 405
            and "no such path" not in answer.text
            and (path != "/api/events" or answer.status == 200)
        ):
            yield line


@pytest.fixture
def admin(start, etcd_tls, certs):
    """Of a proxy that has had enough traffic for every metric to have a sample."""
    proxy = start(api.Proxy(f"https://{etcd_tls.address}", admin="127.0.0.1:0", cacert=certs.ca))
    client = start(Client(proxy.address))
    client.unary(RANGE, encode({1: b"key"}))
    net.request(proxy.address, "/health")
    proxy.add_rule(do="rst_stream")
    fails(client.unary, RANGE, b"")
    proxy.wait_for("finding")
    return proxy.admin_address


def test_nothing_released_has_disappeared(admin):
    offered = {*commands(), *python_names(), *event_fields(), *file_keys(), *kinds(), *metrics(admin), *routes(admin)}
    assert len(RELEASED) > 700
    assert [line for line in RELEASED if line not in offered] == []
