"""Short forms, and the warnings for a rule that loads and will not fire."""

import pytest
import yaml

from h2scope.builtin import CATALOGUE
from h2scope.config.errors import ConfigError
from h2scope.config.rules import load_rules, parse_rules, scenario_names
from h2scope.rules.book import RuleBook
from h2scope.state.scope import Scope
from tests.config.test_rule_files import VALIDATOR
from tests.support import net
from tests.support.cli import h2scope

PUT = "match: {method: '*/Put'}"


def parsed(*rules):
    return parse_rules(f"rules: [{', '.join('{' + rule + '}' for rule in rules)}]".encode(), "a.yaml")


def notes(rule_file):
    book = RuleBook(Scope(""), "api", CATALOGUE.shapes, CATALOGUE.methods)
    book.add(rule_file, 0.0)
    return [armed.note for armed in book.rules]


@pytest.mark.parametrize(
    ("short", "long"),
    [
        ("delay: 2s", "delay: {duration: 2s}"),
        ("status: UNAVAILABLE", "status: {code: 14}"),
        ("rst_stream: CANCEL", "rst_stream: {code: 8}"),
        ("goaway: ENHANCE_YOUR_CALM", "goaway: {code: 11}"),
        ("http: 502", "http: {status: 502}"),
        ("throttle: 1KiB/s", "throttle: {rate: 1KiB/s}"),
        ("blackhole: 1s", "blackhole: {duration: 1s}"),
        ("close: reset", "close: {how: reset}"),
    ],
)
def test_a_fault_takes_its_main_argument_alone(short, long):
    assert parsed(f"do: {{{short}}}") == parsed(f"do: {{{long}}}")
    VALIDATOR.validate({"rules": [{"do": yaml.safe_load(short)}]})


@pytest.mark.parametrize(
    ("rule", "error"),
    [
        ("do: {delay: 2}", "write 2s or 2ms"),
        ("do: {settings: 1}", "as in `settings: {max_concurrent_streams: ...}`"),
        ("do: {end_stream: now}", "write `do: end_stream`"),
        ("do: {set: 5}", "as in `set: {TTL: 5}`"),
        ("after: {delay: 1s}, do: close", "`{rule: NAME, delay: 2s}`"),
        ("match: {request: {key: a}}, do: close", "needs `at: request_message` or one of"),
        ("match: {method: '*/LeaseGrant', key: a}, at: response, do: close", "this method's request names no key"),
        ("match: {request: {key: []}}, at: response, do: close", "needs a `key` or `fields`"),
        (f"{PUT}, at: response_message, do: compact", "works only on /etcdserverpb.Watch/Watch"),
    ],
)
def test_a_wrong_form_is_refused_with_the_right_one(rule, error):
    with pytest.raises(ConfigError) as raised:
        parsed(rule)
    assert error in str(raised.value)


@pytest.mark.parametrize(
    ("rules", "warning"),
    [
        (["match: {method: Put}, do: close"], "as /etcdserverpb.KV/Put, or as '*/Put'"),
        (["match: {method: SayHello}, do: close"], "as /package.Service/SayHello"),
        (["match: {method: KV/Put}, do: close"], "did you mean /etcdserverpb.KV/Put?"),
        (["match: {method: /etcdserverpb.KV/Get}, do: close"], "that service has Range, Put"),
        (["match: {method: /etcdserverpb.Leases/*}, do: close"], "did you mean /etcdserverpb.Lease/"),
        (["match: {method: '*/Put', key: a}, at: response_message, do: close"], "only if the request sets `prev_kv`"),
        (["after: 15m, do: close"], "expires there after 10m"),
        (["probability: 0, do: close"], "`probability` is 0"),
        (["per: stream, skip: 1, do: close"], "`request` comes only once"),
        (["name: a, dry_run: true, do: close", "after: {rule: a}, do: close"], "a dry run starts no other rule"),
        (["name: slow, do: {delay: 1s}", f"{PUT}, do: close"], "while 'slow' is armed"),
        ([f"{PUT}, do: {{delay: 1s}}", "match: {method: /etcdserverpb.KV/Put}, do: close"], "comes first"),
        ([f"{PUT}, do: rst_stream", f"{PUT}, at: response, do: close"], "ends the call at its request"),
    ],
    ids=str,
)
def test_a_rule_that_will_not_fire_is_armed_with_a_warning(rules, warning):
    *others, last = notes(parsed(*rules))
    assert warning in last and not any(others)


@pytest.mark.parametrize(
    "rules",
    [
        ["match: {method: [/shop.Cart/Put, '*/Get', /health, /etcdserverpb.Auth/UserAdd]}, do: close"],
        ["match: {method: '*/Range', key: a}, at: response_message, do: close"],
        ["match: {method: '*/Put', key: a}, at: response, do: close"],
        ["after: 15m, for: 1m, do: close"],
        ["at: request_message, per: stream, skip: 1, do: drop"],
        ["times: 1, do: {delay: 1s}", "do: close"],
        ["for: 1s, do: {delay: 1s}", "do: close"],
        [f"{PUT}, do: {{delay: 1s}}", "do: close"],
        ["do: {delay: 1s}", "at: response, do: close"],
        ["do: rst_stream", "match: {path: /health}, do: {http: 503}"],
        ["match: {client: 10.0.0.1}, do: close", "do: close"],
    ],
    ids=str,
)
def test_one_that_looks_like_it_has_none(rules):
    assert not any(notes(parsed(*rules)))


@pytest.mark.parametrize("name", scenario_names())
def test_no_scenario_has_a_warning(name):
    assert not any(notes(load_rules(name)))


def test_check_and_a_running_proxy_give_the_warning_and_the_api_arms_a_scenario(tmp_path, run_proxy):
    file = tmp_path / "theirs.yaml"
    file.write_text("rules: [{name: typo, match: {method: Put}, do: close}]")
    checked = h2scope("rules", "check", file, check=True).stdout
    assert "ok, 1 rule, 1 warning" in checked and "warning: typo cannot match" in checked

    proxy = run_proxy("--upstream", net.free_address(), "--faults", "api", "--rules", file)
    assert proxy.wait_for("rules", action="doubtful")["error"].startswith("typo cannot match")
    answer = proxy.api("/api/scenarios/lost-answer", "POST")
    assert answer["changed"] == ["lost-answer"] and "cannot match" in answer["rules"][0]["note"]
    assert [each["name"] for each in proxy.api("/api/scenarios")["scenarios"]] == scenario_names()
    for name, hint in (("lost-anser", "did you mean 'lost-answer'"), (str(file), "no scenario named")):
        refusal = net.request(proxy.admin, f"/api/scenarios/{name}", method="POST")
        assert (refusal.status, hint in refusal.text) == (404, True)
