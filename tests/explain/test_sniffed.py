"""The log of `sniff` is told as a capture, and what a capture missed is never taken for known."""

import pytest

from h2scope import events
from h2scope.explain.reading import Reading
from h2scope.explain.render import Renderer
from tests.support.logs import RANGE, WATCH, Log

SERVER = "10.2.0.1:2379"
OUTBOUND, INBOUND = (f"{SERVER} via 127.0.0.1:15001", SERVER), (SERVER, f"{SERVER} from 127.0.0.6")
LATE = {"joined_late": True, "sizes": (0, 0)}


def sniffed(*listeners):
    log = Log("laptop", upstream=SERVER, ready=False)
    log.add(0, events.Ready(listeners=[], admin=None, log_calls=True, capture="standard input"))
    for conn, log.listener in enumerate(listeners, 1):
        log.opened(1, conn).joined_late = True
    return log


@pytest.fixture
def told(tmp_path):
    def explain(log):
        log.stopped(100)
        account, _ = Reading().account_of([log.write(tmp_path / "sniff.jsonl")])
        return account, " ".join(Renderer(account, False, 120).text().split())

    return explain


def across(sides, ahead, behind):
    """Each is the arguments of a reset."""
    log = sniffed(*sides)
    for conn, (log.listener, (start, end, fields)) in enumerate(zip(sides, (ahead, behind), strict=True), 1):
        log.reset(start, end, conn=conn, **fields)
    return log


def origins(account, listener):
    lines = [line for line in account.timeline if line.seen_by == listener]
    return [(origin.made_by, origin.confidence) for line in lines for origin in line.origins]


def test_it_names_no_proxy_and_says_what_the_capture_lacks(told):
    log = sniffed(SERVER)
    log.add(2, events.PacketsLost(reason="a gap", from_="upstream", bytes=2896), 1)
    log.add(3, events.PacketsLost(reason="tcpdump dropped them", packets=7))
    log.reset(4, 5, method_inferred=True)
    account, text = told(log)
    assert {line.seen_by for line in account.timeline if line.first_call} == {SERVER}
    assert f"{WATCH} (inferred): RST_STREAM INTERNAL_ERROR" in text
    for words in ("joined 1 connection late", "lacks 2,896 bytes in 1 gap", "lacks 7 packets"):
        assert words in text
    assert "proxy" not in " ".join(account.notes)


def test_an_empty_one_blames_no_client(told):
    account, text = told(sniffed())
    assert not account.no_client
    assert "held no connection" in text
    assert "http_proxy" not in text


def test_an_answer_whose_status_is_unknown_is_neither_a_success_nor_a_cancel(told):
    log = sniffed(SERVER)
    log.call(2, 3, RANGE, status="unknown", routine=True)
    account, _ = told(log)
    assert (account.failed_calls, account.routine) == (0, {"connection": 1, "unknown-status call": 1})


@pytest.mark.parametrize("sides", [OUTBOUND, INBOUND], ids=["outbound", "inbound"])
@pytest.mark.parametrize(("by", "maker"), [("client", "hop"), ("upstream", "back")])
def test_late_calls_are_paired_by_their_ends_whatever_was_seen_of_them(told, sides, by, maker):
    ahead, behind = {"method": "unknown", **LATE}, {"by": by, "method_inferred": True, **LATE}
    account, text = told(across(sides, (1, 50, ahead), (30, 50.001, behind)))
    assert origins(account, sides[0]) == [(maker, "likely")]
    assert ("after an unknown time" in text) == (maker == "hop")
    assert "49s" not in text and "20s" not in text


@pytest.mark.parametrize(
    "behind",
    [
        (1, 70, {"by": "client", **LATE}),
        (1, 50, {"by": "client", "method": RANGE, **LATE}),
        (49, 50, {"by": "client"}),
    ],
    ids=["first seen together, but ended later", "another method", "began after the first was under way"],
)
def test_a_late_call_with_no_twin_blames_nobody(told, behind):
    account, _ = told(across(OUTBOUND, (1, 50, LATE), behind))
    assert origins(account, OUTBOUND[0]) == [("unknown", "possible")]
    assert not account.findings


def test_equal_lower_bounds_are_no_timer(told):
    log = sniffed(*OUTBOUND)
    for end in (30, 40, 50):
        for conn, (log.listener, by) in enumerate(zip(OUTBOUND, ("upstream", "client"), strict=True), 1):
            log.reset(end - 10, end, by=by, conn=conn, **LATE)
    account, _ = told(log)
    (fault,) = account.findings
    assert (fault.kind, fault.count) == ("hop-fault", 3)
    assert "timer" not in " ".join(fault.evidence)
