"""No stored value, token or secret path reaches any output, whichever logging options are on."""

import base64
import itertools
import json

import pytest

from h2scope import events
from h2scope.api import describe
from h2scope.config.rules import parse_rules
from h2scope.rules.from_events import rule_file_text
from h2scope.wire.paths import grpc_name
from tests.support import net
from tests.support.cli import RunningProxy, h2scope
from tests.support.consul import Consul
from tests.support.etcd import Etcd, etcdctl
from tests.support.etcd_client import PUT, RANGE, EtcdClient
from tests.support.playback import Playback
from tests.support.strict_peer import GRPC_RESPONSE, Conversation, message, request_headers

# A secret has `canary` in it, in either case, and a key has `keyname`.
OPTIONS = [(), ("--log-calls", "--quiet", "--key-depth=3"), ("--log-keys",), ("--log-calls", "--log-keys")]
SECRETS = [("x-api-key", "CANARY"), ("cookie", "CANARY")]
FORM = {"content-type": "application/x-www-form-urlencoded"}
ENCODED = base64.b64encode(b"CANARY").decode()
ETCD_REQUESTS = [
    ("PUT", "/v2/keys/keyname", "value=CANARY"),
    ("PUT", "/v2/keys/keyname?prevValue=CANARY2", "value=CANARY3"),
    ("DELETE", "/v2/keys/keyname?prevValue=CANARY2", None),
    ("PUT", "/v2/keys/keyname?prevExist=false", "value=CANARY"),
    ("PUT", "/v2/keys/keyname/below", "value=CANARY"),
    ("PUT", "/v2/keys/keyname", "value=CANARY%zz&ttl=CANARY"),
    ("PUT", "/v2/keys/keyname?prevIndex=CANARY", "value=1&ttl=CANARY"),
    ("GET", "/v2/auth/users/CANARY", None),
    ("DELETE", "/v2/members/CANARY", None),
    ("POST", "/v3/kv/put", json.dumps({"key": "a2V5", "value": ENCODED, "lease": 1234})),
    ("POST", "/v3/kv/put", '{"key": "a2V5", "value": "CANARY!"}'),
    ("POST", "/v3/kv/put", '{"key": "a2V5", "lease": "CANARY"}'),
    ("POST", "/v3/kv/txn", '{"compare": [{"result": "CANARY"}]}'),
    ("POST", "/v3/auth/authenticate", '{"name": "root", "password": "CANARY"}'),
    *(("POST", path, "CANARY") for path in ("/v3/kv/canary", "/v3/kv/put/canary", "/v3/canary", "/v2/CANARY")),
]
CONSUL_REQUESTS = [
    ("PUT", "/v1/kv/canary?token=CANARY", "CANARY"),
    ("PUT", "/v1/kv/canary", "CANARY"),
    ("GET", "/v1/kv/canary?raw", None),
    ("PUT", "/v1/kv/canary?cas=CANARY", "CANARY"),
    ("PUT", "/v1/kv/canary?acquire=CANARY", "CANARY"),
    ("PUT", "/v1/txn", json.dumps([{"KV": {"Verb": "cas", "Key": "canary", "Value": ENCODED, "Index": 1}}])),
    ("PUT", "/v1/txn", '[{"KV": {"Verb": "CANARY", "Key": "canary", "Value": "CANARY!"}}]'),
    ("PUT", "/v1/acl/token", '{"SecretID": "CANARY"}'),
    ("PUT", "/v1/acl/policy", '{"Name": "a", "Rules": "CANARY {"}'),
    ("POST", "/v1/acl/login", '{"AuthMethod": "canary", "BearerToken": "CANARY"}'),
    *(("GET", f"/v1/{path}", None) for path in ("acl/info/CANARY", "acl/token/CANARY", "acl/canary", "CANARY")),
    *(("GET", path, None) for path in ("/v1/health/service/a?index=CANARY", "/x?CANARY", "/CANARY/x", "/api/canary")),
]


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    """By the options of a proxy that the same traffic went through: its events, and all that it gave out."""
    acl = {"acl": {"enabled": True, "default_policy": "deny", "tokens": {"master": "canary-master"}}}
    with Etcd("--enable-v2") as etcd, Consul(acl) as consul:
        config = tmp_path_factory.mktemp("secrets") / "h2scope.yaml"
        config.write_text(
            f"listeners: [{{name: etcd, listen: 0, upstream: '{etcd.address}'}}, "
            f"{{name: consul, listen: 0, upstream: '{consul.address}'}}]"
        )
        return {options: observe(config, tmp_path_factory.mktemp("proxy"), options) for options in OPTIONS}


def observe(config, folder, options):
    log, report = folder / "log", folder / "report.html"
    with RunningProxy("--config", config, "--log", log, "--faults", "api", *options) as proxy:
        store, agent = proxy.addresses["etcd"], proxy.addresses["consul"]
        use_etcd(proxy, store)
        use_consul(agent)
        paths = ("/", "/metrics", "/api/status", "/api/connections", "/api/findings", "/api/rules", "/api/history")
        paths += tuple(f"/api/top?by={by}" for by in ("client", "method", "prefix"))
        texts = {path: net.request(proxy.admin, path).text for path in paths}
        if options == OPTIONS[-1]:
            texts |= {f"probe {address}": h2scope("probe", "--json", address).stdout for address in (store, agent)}
        assert proxy.stop() == 0
        texts |= {"stdout": "".join(proxy.lines), "stderr": proxy.log(), "log": log.read_text()}
    logged = list(map(events.decode, log.read_text().splitlines()))
    texts["explain"] = h2scope("explain", log, "--html", report).stdout
    texts["report"], texts["rules"] = report.read_text(), rule_file_text(logged, "log")
    return logged, texts | {"terminal": "\n".join(map(describe, logged))}


def use_etcd(proxy, store):
    for verb, path, body in ETCD_REQUESTS:
        net.request(store, path, verb, body, FORM if path.startswith("/v2") else None)
    with EtcdClient(store) as client, client.watch("keyname") as watch:
        proxy.arm({"match": {"method": RANGE}, "at": "trailers", "times": 1, "do": "rst_stream"})
        client.put("keyname", "CANARY value", metadata=SECRETS)
        assert watch.changes()[0][2] == b"CANARY value"
        assert client.channel.unary_unary(RANGE).future(b"\x0a\x07keyname", metadata=SECRETS).code().name == "INTERNAL"
        for path in (f"/CANARY{PUT}", f"{PUT}/CANARY", f"{PUT}?token=CANARY"):
            assert client.channel.unary_unary(path).future(b"").code().name == "UNIMPLEMENTED"
        etcdctl(store, "user", "add", "root:CANARY", check=False)
        for command in ("user grant-role root root", "auth enable", "--user root:CANARY get keyname"):
            etcdctl(store, *command.split())
        for name in ("token", "authorization"):
            assert client.channel.unary_unary(PUT).future(b"\x0a\x01k", metadata=[(name, "CANARY")]).exception()
    etcdctl(store, "--user", "root:CANARYwrong", "get", "keyname", check=False)
    etcdctl(store, "--user", "root:CANARY", "auth", "disable")


def use_consul(agent):
    for token, (verb, path, body) in itertools.product(("canary-master", "CANARY", ""), CONSUL_REQUESTS):
        net.request(agent, path, verb, body, {"X-Consul-Token": token})
    for opening in (b"CANARY opaque", b"GET http://user:CANARY@a/?CANARY HTTP/1.1\r\nCANARY\r\n\r\n"):
        with net.connect(agent) as sock:
            sock.sendall(opening + b"\r\n\r\n")
            sock.recv(100)


def lines_with(words, texts):
    lines = ((name, line) for name, text in texts.items() for line in text.splitlines())
    return [f"{name}: {line[:600]}" for name, line in lines if any(word in line.lower() for word in words)]


@pytest.mark.parametrize("options", OPTIONS, ids=" ".join)
def test_no_secret_reaches_any_output(outputs, options):
    _, texts = outputs[options]
    assert [name for name, text in texts.items() if not text and name != "stderr"] == []
    assert lines_with(["canary", ENCODED.lower()], texts) == []
    if "--key-depth=3" in options:
        # One key lies below that name, which makes it a prefix there.
        assert "/keyname/" in texts["/api/top?by=prefix"] and not lines_with(["/below"], texts)
        texts = {name: text.replace("/keyname/", "") for name, text in texts.items()}
    assert bool(lines_with(["keyname"], texts)) == ("--log-keys" in options)


def test_what_diagnosis_needs_is_kept(outputs):
    logged, texts = outputs[OPTIONS[-1]]
    told = {(event.method, event.message) for event in logged if event.event == "call"}
    assert told >= {
        ("/v2/keys", "errorCode 101: Compare failed"),
        ("/v2/keys", "errorCode 105: Key already exists (/keyname)"),
        ("/v3/kv/put", "etcdserver: requested lease not found"),
        ("/v1/kv", "ACL not found"),
        (f"/*{PUT}", "unknown service */etcdserverpb.KV"),
    }
    assert "/etcdserverpb.Auth/Authenticate" in {method for method, _ in told}
    for route in ("/v1/acl/token", "/v1/acl/*", "/v1/txn", "/v3/kv/*", "/api/*", "/*/x"):
        assert f'route="{route}"' in texts["/metrics"]


@pytest.mark.parametrize(
    ("header", "said", "logged"),
    [
        (("authorization", "Bearer CANARY.1"), "bad Bearer token CANARY.1", "bad Bearer token *"),
        (("cookie", "a=1; id=CANARY"), "no session CANARY", "no session *"),
        (("x-bin", "CANARY!"), 'malformed binary metadata "CANARY!"', 'malformed binary metadata "*"'),
        (("x-forwarded-for", "10.0.0.1"), "10.0.0.1 may not call etcd", "10.0.0.1 may not call etcd"),
    ],
)
def test_a_status_text_that_repeats_a_credential_is_logged_without_it(header, said, logged):
    talk = Conversation(Playback())
    stream, served = talk.call("/a.B/C", end=True, headers=[header])
    talk.server.send_headers(served, [*GRPC_RESPONSE, ("grpc-status", "16"), ("grpc-message", said)], end=True)
    assert talk.settle() and stream.header("grpc-message") == said
    assert [call.message for call in talk.playback.events("call")] == [logged]


def test_a_rule_made_from_the_log_matches_the_hidden_path():
    def call(playback):
        talk = Conversation(playback)
        stream = talk.client.open(request_headers("/CANARY/a.B/C"))
        talk.client.send_data(stream, message(b""), end=True)
        return talk.settle(), stream

    talk, stream = call(Playback())
    talk.server.send_reset(talk.server.streams[stream.id], 2)
    text = rule_file_text(talk.settle().playback.log, "log")
    assert "CANARY" not in text and parse_rules(text.encode(), "replay")
    (replay := Playback()).load(text)
    assert call(replay)[1].reset == 2


@pytest.mark.parametrize(
    ("path", "shown"),
    [("/s3cret-t0ken", "/*"), ("s3cret-t0ken", "*"), ("/eyJhbGci.Abc.Def", "/*"), ("/etcdserverpb.KV.Range",) * 2],
)
def test_a_grpc_path_of_one_segment_is_shown_only_if_it_is_a_name(path, shown):
    assert grpc_name(path) == shown
