import json
from pathlib import Path

import jsonschema
import pytest
import yaml

from h2scope.config.errors import ConfigError
from h2scope.config.rules import SCENARIOS, load_rules, parse_rules, rules_as_json, scenario_names
from h2scope.config.schema import rule_file_schema
from h2scope.rules.faults import base

VALIDATOR = jsonschema.Draft202012Validator(rule_file_schema())
PLAIN = """\
version: 1
rules:
  - name: résumé
    match:
      method: /etcdserverpb.KV/Range
    times: 3
    do:
      rst_stream: {code: STREAM_CLOSED}
"""
STORED = Path(__file__).parent / "stored"


def one_rule(text):
    return f"rules:\n  - {text}\n".encode()


@pytest.mark.parametrize(
    "content",
    [
        PLAIN.encode("utf-8-sig"),
        PLAIN.replace("\n", "\r\n").encode(),
        PLAIN.replace("\n", "\r\n").encode("utf-16"),
        PLAIN.encode("utf-16-be"),
        json.dumps(yaml.safe_load(PLAIN), indent="\t").encode(),
        f"---\n{PLAIN}...\n".encode(),
        PLAIN.replace("STREAM_CLOSED", "stream_closed").encode(),
        PLAIN.replace("STREAM_CLOSED", "StreamClosed").encode(),
        PLAIN.replace("STREAM_CLOSED", "5").encode(),
        PLAIN.replace("STREAM_CLOSED", "0x5").encode(),
        PLAIN.replace("/etcd", "etcd").encode(),
        PLAIN.replace("times: 3", "<<: &three {times: '3'}").encode(),
        PLAIN.replace("      rst_stream", "      - rst_stream").encode(),
    ],
)
def test_files_as_people_save_them_load_alike(content):
    assert parse_rules(content, "a.yaml") == parse_rules(PLAIN.encode(), "a.yaml")


def test_text_is_never_taken_for_something_else():
    [rule] = parse_rules(one_rule("{at: connect, do: [{prepend: {hex: 03}}, {goaway: {debug: off}}]}"), "a").rules
    assert (rule.do[0].hex, rule.do[1].debug) == (b"\x03", "off")
    [rule] = parse_rules(json.dumps({"rules": [{"do": {"status": {"code": 1, "message": "🙂"}}}]}).encode(), "a").rules
    assert rule.do[0].message == "🙂"


@pytest.mark.parametrize(
    ("content", "error"),
    [
        (PLAIN.replace("times", "tiems"), "a.yaml:6: unknown key 'tiems' in a rule; did you mean 'times'?"),
        (PLAIN.replace("rst_stream", "rst_steam"), "a.yaml:8: 'rst_steam' is not a fault; did you mean 'rst_stream'?"),
        (PLAIN.replace("M_CLOSED", "M_CLOSE"), "a.yaml:8: `code`: 'STREAM_CLOSE' is not an HTTP/2 error code; did you"),
        (PLAIN + "    times: 4\n", "a.yaml:9: the key 'times' is repeated; it is also at a.yaml:6"),
        ('{"rules": [], "rules": []}', "a.yaml:1: the key 'rules' is repeated"),
        (PLAIN + "    for: 30\n", "a.yaml:9: `for`: the duration '30' has no unit; write 30s or 30ms"),
        (PLAIN + "    at: reqest\n", "did you mean 'request'?"),
        (PLAIN + "    at: idle\n", "write this moment as `at: {idle: 30s}`"),
        (PLAIN + "    probability: 30\n", "not a probability"),
        (PLAIN.replace(" 3", ""), "a.yaml:6: `times` takes one value, and this is empty"),
        (PLAIN.replace("version: ", "version:\xa0"), "line 1 has a no-break space"),
        (f"```yaml\n{PLAIN}```", "remove the Markdown fence"),
        (PLAIN.replace("3", "0"), "`times`: it must be at least 1"),
        (PLAIN.replace("version: 1", "version: 2"), "reads version 1, not '2'"),
        (PLAIN.replace("/etcdserverpb.KV/Range", "[]"), "a.yaml:5: `method` is empty"),
        (PLAIN.replace("/etcdserverpb.KV/Range", "*/Range"), "a.yaml:5: not valid YAML"),
        (PLAIN.replace("    times", "\ttimes"), "indent with spaces, not tabs"),
        (PLAIN + PLAIN.partition("rules:\n")[2], "a.yaml:9: the rule name 'résumé' is used twice"),
        (PLAIN + "---\n" + PLAIN, "a second YAML document"),
        ("rules: [{name: a}]", "a rule needs `do`"),
        ("rules: !!python/object:os.system []\nx: !env y", "tags such as '!env' are not supported"),
        ("#" * (1 << 20) + "\n", "larger than 1 MiB"),
        ("[" * 200 + "]" * 200, "nested more than 32 deep"),
        (
            "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(30)),
            "aliases are expanded",
        ),
    ],
    ids=lambda value: value[-30:],
)
def test_a_mistake_names_file_line_and_cause(content, error):
    with pytest.raises(ConfigError) as raised:
        parse_rules(content.encode(), "a.yaml")
    assert error in str(raised.value) and "\n" not in str(raised.value)


def test_a_file_in_another_encoding_is_not_guessed_at():
    with pytest.raises(ConfigError, match=r"a\.yaml:3: this is not UTF-8"):
        parse_rules(PLAIN.encode("cp1252"), "a.yaml")


@pytest.mark.parametrize(
    ("rule", "error"),
    [
        ("{do: drop}", "`drop` cannot work at `request`"),
        ("{at: connect, do: rst_stream}", "`rst_stream` cannot work at `connect`"),
        ("{do: {prepend: {hex: '03'}}}", "it works at connect"),
        ("{at: trailers, do: {http: {status: 502}}}", "`http` cannot work at `trailers`"),
        ("{at: connect, match: {method: /a/b}, do: close}", "no call yet"),
        ("{match: {protocol: tls}, do: close}", "`protocol: tls` is not"),
        ("{match: {protocol: http1}, do: goaway}", "must read HTTP/2"),
        ("{at: response, do: {rst_stream: {code: 7}}}", "may_have_run: true"),
        ("{at: now, do: {goaway: {last_stream: 0}}}", "may_have_run: true"),
        ("{do: [rst_stream, end_stream]}", "has ended the stream"),
        ("{do: [stall, rst_stream]}", "without a duration"),
        ("{do: [close, ping]}", "follows `close`"),
        ("{do: {settings: {initial_window_size: 1}}}", "cannot be injected"),
        ("{do: settings}", "names no setting"),
        ("{do: {http: {status: 502, headers: {'a b': c}}}}", "not a valid HTTP header"),
        ("{match: {key: a}, do: close}", "need `at: request_message`"),
        ("{at: now, match: {headers: {a: b}}, do: close}", "only sees streams opened after arming"),
        ("{at: response_message, match: {method: /a/b}, do: {set: {TTL: 1}}}", "whose messages are known"),
        ("{at: response_message, match: {method: '*/LeaseGrant'}, do: {set: {TLL: 1}}}", "TTL"),
    ],
)
def test_a_combination_that_cannot_work_is_refused(rule, error):
    with pytest.raises(ConfigError, match=r"^a\.yaml:2: ") as raised:
        parse_rules(one_rule(rule), "a.yaml")
    assert error in str(raised.value)


@pytest.mark.parametrize("name", scenario_names())
def test_a_scenario_loads_by_name_explains_itself_and_fits_the_schema(name):
    text = (SCENARIOS / f"{name}.yaml").read_text()
    assert text.startswith("# ") and load_rules(name).rules
    assert parse_rules(rules_as_json(name), "api") == load_rules(f"{name}.yaml")
    VALIDATOR.validate(yaml.safe_load(text))


def test_the_schema_and_the_loader_agree_on_which_fault_works_when():
    arguments = {
        "status": {"code": 14}, "http": {"status": 502}, "delay": {"duration": "1s"}, "throttle": {"rate": "1KiB/s"},
        "truncate": {"bytes": 1}, "set": {"header.revision": 1}, "settings": {"max_concurrent_streams": 1},
        "prepend": {"hex": "03"},
    }  # fmt: skip
    for fault in base.FAULTS:
        for moment in base.MOMENTS:
            if (fault, moment) == ("set", "request_message"):
                continue
            at = {moment: "1s"} if moment in base.TIMED_MOMENTS else moment
            document = {"rules": [{"at": at, "do": {fault: arguments.get(fault, {})}}]}
            try:
                loads = bool(parse_rules(json.dumps(document).encode(), "a"))
            except ConfigError:
                loads = False
            assert VALIDATOR.is_valid(document) == loads, document
    assert not VALIDATOR.is_valid({"rules": [{"do": "close", "tiems": 1}]})
    assert not VALIDATOR.is_valid({"rules": [{"do": "close", "for": 30}]})


def test_a_stored_version_1_file_opens_whole():
    rule_file = load_rules(STORED / "rules-v1.yaml")
    assert {fault.name for rule in rule_file.rules for fault in rule.do} == set(base.FAULTS) - {"compact"}
    first = rule_file.rules[0]
    assert (rule_file.seed, first.after.seconds, first.for_, first.skip, first.every) == (7, 1, 90, 1, 2)
    assert (first.probability, first.times, first.per, first.match.headers) == (
        0.5,
        3,
        "connection",
        {"x-team": "blue"},
    )
