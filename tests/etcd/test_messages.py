"""What rules can read and set in etcd's messages."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from h2scope.systems.etcd.api import METHODS
from tests.support.etcd_client import MEMBER_LIST, PUT, RANGE, STATUS, TIME_TO_LIVE, TXN, WATCH
from tests.support.protobuf import Message, encode

REQUESTS, RESPONSES = ({method: both[side] for method, both in METHODS.items()} for side in (0, 1))

HEADER = {1: 11, 2: 22, 3: 5, 4: 2}


def rewrite(kind, fields, **texts):
    values = {path: kind.parse_value(path, text) for path, text in texts.items()}
    return kind.rewrite(encode(fields), values)


def test_set_changes_one_field_and_keeps_the_rest_in_order():
    answer = {1: HEADER, 2: 7, 3: 59, 4: 60, 99: b"from a newer etcd"}
    assert rewrite(RESPONSES[TIME_TO_LIVE], answer, TTL="9223372036") == encode(answer | {3: 9223372036})
    assert rewrite(RESPONSES[TIME_TO_LIVE], answer, TTL="-1") == encode(answer | {3: -1})
    changed = rewrite(RESPONSES[TIME_TO_LIVE], answer, **{"header.raft_term": "300"})
    assert changed == encode(answer | {1: HEADER | {4: 300}})


def test_set_adds_an_absent_field_where_it_belongs():
    changed = rewrite(RESPONSES[WATCH], {1: HEADER, 11: {2: {1: b"k"}}}, canceled="true", compact_revision="9")
    assert changed == encode({1: HEADER, 4: 1, 5: 9, 11: {2: {1: b"k"}}})


def test_set_reaches_every_element_of_a_list():
    members = [{1: 1, 4: ["http://a:2379", "http://b:2379"]}, {1: 2}]
    changed = Message(rewrite(RESPONSES[MEMBER_LIST], {2: members}, **{"members.clientURLs": "http://proxy:1"}))
    assert [member.fields[4] for member in changed.messages(2)] == [[b"http://proxy:1"]] * 2


def test_set_does_not_turn_a_cancel_into_a_create():
    cancel = {2: {1: 4}}
    assert rewrite(REQUESTS[WATCH], cancel, **{"create_request.start_revision": "1"}) == encode(cancel)


def test_a_cut_message_cannot_be_rewritten():
    with pytest.raises(ValueError, match="not valid protobuf"):
        REQUESTS[PUT].rewrite(encode({1: b"key", 2: b"value"})[:-1], {"lease": 1})


@pytest.mark.parametrize(
    ("kind", "fields", "keys"),
    [
        (REQUESTS[RANGE], {1: b"a", 2: b"b"}, [b"a"]),
        (REQUESTS[PUT], {1: b"a", 2: b"value"}, [b"a"]),
        (REQUESTS[TXN], {1: {3: b"if"}, 2: {2: {1: b"then"}}, 3: {4: {2: {3: {1: b"in"}}}}}, [b"if", b"then", b"in"]),
        (REQUESTS[WATCH], {1: {1: b"a"}}, [b"a"]),
        (RESPONSES[WATCH], {1: HEADER, 11: [{2: {1: b"a", 5: b"v"}}, {1: 1, 2: {1: b"b"}}]}, [b"a", b"b"]),
        (RESPONSES[RANGE], {1: HEADER, 2: [{1: b"a", 5: b"v"}]}, [b"a"]),
    ],
)
def test_keys(kind, fields, keys):
    assert kind.has_keys()
    assert kind.keys(encode(fields)) == keys


def test_the_start_of_a_large_message_gives_its_key():
    assert REQUESTS[TXN].keys(encode({2: {2: {1: b"big", 2: bytes(100_000)}}})[:64]) == [b"big"]
    assert not REQUESTS[STATUS].has_keys()


def test_values_have_their_defaults_and_signs():
    answer, kind = encode({1: HEADER, 3: -1}), RESPONSES[TIME_TO_LIVE]
    assert kind.values(answer, "TTL") == [-1]
    assert kind.values(answer, "grantedTTL") == [0]
    assert kind.values(answer, "header.member_id") == [22]
    assert kind.values(answer, "keys") == []
    assert REQUESTS[RANGE].values(b"", "serializable") == [REQUESTS[RANGE].parse_value("serializable", "false")]


def test_enums_go_by_name():
    kind = RESPONSES[WATCH]
    events = encode({11: [{2: {1: b"a"}}, {1: 1}]})
    assert kind.values(events, "events.type") == [kind.parse_value("events.type", name) for name in ("PUT", "delete")]


@pytest.mark.parametrize("text", ["694d77aa9e38260f", "0x694d77aa9e38260f", str(0x694D77AA9E38260F)])
def test_a_lease_id_can_be_written_as_etcdctl_prints_it(text):
    assert REQUESTS[TIME_TO_LIVE].parse_value("ID", text) == 0x694D77AA9E38260F


@pytest.mark.parametrize(
    ("path", "text", "words"),
    [
        ("ttl", "1", "the message has no field `ttl`; did you mean `TTL`?"),
        ("header.term", "1", "`header` has no field `term`; did you mean `raft_term`?"),
        ("header", "1", "`header` is a message; name one of its fields: header.cluster_id"),
        ("TTL.x", "1", "`TTL` has no fields of its own"),
        ("TTL", "soon", "`TTL` is a whole number, not 'soon'"),
        ("TTL", str(1 << 63), "`TTL` is from -9223372036854775808 to 9223372036854775807"),
        ("header.raft_term", "-1", "`header.raft_term` is from 0 to"),
    ],
)
def test_a_mistake_is_named(path, text, words):
    with pytest.raises(ValueError) as caught:
        RESPONSES[TIME_TO_LIVE].parse_value(path, text)
    assert str(caught.value).startswith(words)


def test_no_rule_can_guess_a_password_or_a_token():
    for kinds, secret in ((REQUESTS, "password"), (RESPONSES, "token")):
        with pytest.raises(ValueError, match="has no field"):
            kinds["/etcdserverpb.Auth/Authenticate"].parse_value(secret, "guess")


def test_endlessly_nested_transactions_are_cut_off():
    nested = b""
    for _ in range(2000):
        nested = encode({2: {4: nested}})
    assert REQUESTS[TXN].keys(nested) == []


@given(st.binary(max_size=60))
def test_any_bytes_can_be_read_and_a_rewrite_either_takes_or_is_refused(data):
    kind = RESPONSES[TXN]
    assert all(key in data for key in kind.keys(data))
    try:
        changed = kind.rewrite(data, {"succeeded": True, "header.revision": 7})
    except ValueError:
        return
    assert kind.values(changed, "succeeded") == [True]
    assert set(kind.values(changed, "header.revision")) <= {7}
