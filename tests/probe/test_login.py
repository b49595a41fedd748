"""A login goes only where it belongs, and never into the output."""

import json
import socket
import uuid

import grpc
import pytest

from h2scope.probe.login import Logins
from h2scope.systems.etcd.survey import USER
from tests.support.cli import h2scope
from tests.support.consul import Consul
from tests.support.etcd import Etcd
from tests.support.grpc_service import Service
from tests.support.probing import outcome, probed
from tests.support.protobuf import encode
from tests.support.reflection import with_health
from tests.support.waiting import wait_until

pytestmark = pytest.mark.long

SECRET = "s3cr3t-0f-the-test"
BEARER = {"H2SCOPE_BEARER_TOKEN": SECRET}


def with_auth(etcd):
    etcd.ctl("user", "add", f"root:{SECRET}")
    etcd.ctl("role", "add", "root")
    etcd.ctl("user", "grant-role", "root", "root")
    etcd.ctl("auth", "enable")
    return etcd


def guarded(heard, token=SECRET, **options):
    """A server that wants a token, and is careless enough to repeat a wrong one."""

    def check(context):
        heard.append(given := dict(context.invocation_metadata()).get("authorization"))
        if given != f"Bearer {token}":
            context.abort(grpc.StatusCode.UNAUTHENTICATED, f"no such token: {given}")
        return 1

    return with_health(Service(**options), check)


def test_etcd_user(etcd, tmp_path):
    right = {"H2SCOPE_ETCD_USER": f"root:{SECRET}"}
    assert "authentication is off" in probed(etcd.address, env=right)["details"]["login"]
    assert outcome(probed(with_auth(etcd).address, "--cluster")) == (0, set(), [])

    (file := tmp_path / "login").write_text(f"# for the test\nH2SCOPE_ETCD_USER=root:{SECRET}\n")
    for report in (probed(etcd.address, env=right), probed(etcd.address, "--cluster", f"--login-file={file}")):
        assert outcome(report) == (0, set(), [])
        assert report["details"]["read"].startswith("OK") and SECRET not in report["text"]
    # The member's own URL was learned from the server, and is plaintext.
    assert "not sent" in json.dumps(report["members"])

    report = probed(etcd.address, env={"H2SCOPE_ETCD_USER": f"root:not-{SECRET}"})
    assert outcome(report) == (1, {"etcd-login-refused"}, ["login"]) and SECRET not in report["text"]


class CurrentEtcd(grpc.GenericRpcHandler):
    """Current releases want a login for Status and MemberList too. None of them can be installed here."""

    def service(self, details):
        name, token = details.method.rpartition("/")[2], dict(details.invocation_metadata).get("token")
        answers = {"Status": {1: {1: 9, 2: 1}, 2: "3.6.10", 4: 1, 6: 2}, "MemberList": {2: [{1: 1, 2: "m0"}]}}

        def answer(request, context):
            if name == "Authenticate" and SECRET.encode() in request:
                return encode({2: "a-token"})
            if token != "a-token":
                context.abort(grpc.StatusCode.INVALID_ARGUMENT, "etcdserver: user name is empty")
            return encode(answers.get(name, {}))

        return grpc.unary_unary_rpc_method_handler(answer) if "etcdserverpb" in details.method else None


def test_etcd_that_wants_a_login_for_its_status_and_members(start):
    server = Service()
    server.server.add_generic_rpc_handlers([CurrentEtcd()])
    report = probed(start(server).address)
    assert outcome(report) == (0, set(), []) and "user name is empty" in report["details"]["status"]
    report = probed(server.address, env={"H2SCOPE_ETCD_USER": f"root:{SECRET}"})
    assert outcome(report) == (0, set(), [])
    assert "etcd 3.6.10" in report["details"]["status"] and report["details"]["members"] == "1 member: m0"


def test_etcd_user_with_a_long_token_over_tls(start, certs, tmp_path):
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric import rsa

    key = rsa.generate_private_key(65537, 3072)
    pem = serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
    (file := tmp_path / "jwt.pem").write_bytes(key.private_bytes(*pem))
    etcd = with_auth(start(Etcd(f"--auth-token=jwt,priv-key={file},sign-method=RS256", tls=certs.server)))
    report = probed(etcd.url, f"--cacert={certs.ca}", "--cluster", env={"H2SCOPE_ETCD_USER": f"root:{SECRET}"})
    assert outcome(report) == (0, set(), []) and report["details"]["read"].startswith("OK")
    assert "not sent" not in report["text"]


def test_consul_token(start):
    acl = {"enabled": True, "default_policy": "deny", "tokens": {"master": SECRET}}
    agent = start(Consul({"primary_datacenter": "dc1", "acl": acl, "ports": {"grpc": -1}}))
    as_master, weak = {"X-Consul-Token": SECRET}, str(uuid.uuid4())
    body = json.dumps({"SecretID": weak})
    wait_until(lambda: agent.http("/v1/acl/token", "PUT", body, headers=as_master).status == 200, what="ACLs")

    report = probed(agent.address)
    assert outcome(report) == (0, {"consul-http-port"}, []) and "ACLs are on" in report["details"]["agent"]
    report = probed(agent.address, env={"H2SCOPE_CONSUL_TOKEN": SECRET})
    assert outcome(report) == (0, {"consul-grpc-off"}, []) and SECRET not in report["text"]
    for token, status in ((weak, 0), (f"not-{SECRET}", 1)):
        report = probed(agent.address, env={"H2SCOPE_CONSUL_TOKEN": token})
        assert outcome(report) == (status, {"consul-token-refused", "consul-http-port"}, ["login"])
        assert token not in report["text"]


def test_bearer_token(start, certs):
    server = start(guarded([], tls=certs.server))
    assert outcome(probed(server.address, f"--cacert={certs.ca}")) == (0, set(), [])
    report = probed(server.address, f"--cacert={certs.ca}", env=BEARER)
    assert (outcome(report), report["details"]["login"]) == ((0, set(), []), "the token was accepted")


def test_a_refused_token_is_not_shown_even_if_the_server_repeats_it(start):
    report = probed(start(guarded([], token="another")).address, env=BEARER)
    assert outcome(report) == (1, {"probe-login-refused"}, ["login"]) and SECRET[:8] not in report["text"]


@pytest.mark.parametrize("tls", ["unverified", "absent"])
def test_no_login_is_sent_without_the_tls_that_was_asked_for(start, certs, tls):
    heard = []
    server = start(guarded(heard, tls=certs.server if tls == "unverified" else None))
    assert probed(server.address, f"--cacert={certs.other_ca.ca}", env=BEARER)["status"] == 1
    assert not any(heard)


def test_no_login_goes_to_a_server_of_another_kind(start):
    heard = []
    others = {"H2SCOPE_ETCD_USER": f"root:{SECRET}", "H2SCOPE_CONSUL_TOKEN": SECRET}
    assert "not sent" in probed(start(guarded(heard)).address, env=others)["details"]["login"]
    assert heard == [None]


@pytest.mark.parametrize(
    ("env", "text", "words"),
    [
        ({"H2SCOPE_ETCD_USER": SECRET}, None, "NAME:PASSWORD"),
        ({"H2SCOPE_BEARER_TOKEN": f"{SECRET}\nx: y"}, None, "printable ASCII"),
        ({}, f"{SECRET}\n", "line 1"),
        ({}, "", "holds no login"),
        ({}, "#" * 70_000, "too long"),
    ],
    ids=range(5),
)
def test_a_bad_login_gets_one_line_that_does_not_quote_it(tmp_path, env, text, words):
    (file := tmp_path / "login").write_text(text or "")
    with socket.create_server(("127.0.0.1", 0)) as unused:
        flags = [] if text is None else [f"--login-file={file}"]
        done = h2scope("probe", f"127.0.0.1:{unused.getsockname()[1]}", *flags, env=env)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)
    assert words in done.stderr and SECRET not in done.stderr


def test_logins_do_not_show_in_a_traceback():
    assert SECRET not in repr(Logins({USER: SECRET}))
