"""In the casebook, each proxy's traffic is also captured, and `explain` must find the proxy's causes in it.

The capture is of the clients' side, which carries the server's own bytes and none of the proxy's probes. Where the
proxy dials with TLS, or cannot connect, only the server's side shows what a client would have met, so that is used,
with the proxy's key log.
"""

import contextlib
import json
import math
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from h2scope import events
from h2scope.builtin import CATALOGUE
from h2scope.explain.logs import unix_time
from h2scope.explain.reading import Reading
from tests.support import net
from tests.support.cli import RunningProxy
from tests.support.programs import MissingPeer
from tests.support.tap import Tap, Tapped, as_pcap
from tests.support.watched import Watched

SAME = "the same causes"
_NOT_TCP = bytes(20)
_ONLY_INLINE = {cause.name for cause in CATALOGUE.rows.causes if cause.kind.needs == "a proxy"}


@dataclass
class Case:
    # Why its capture may differ, from its mark `capture_differs`.
    excuse: str | None
    # For each of its proxies: `SAME`, or why it is exempt.
    results: list[str] = field(default_factory=list)


# Only while a test of the casebook runs.
current: Case | None = None


@contextlib.contextmanager
def compared(proxy: Watched | RunningProxy, keylog: Path | None = None) -> Iterator[None]:
    """Enter it once the proxy is ready, and leave it before the proxy stops."""
    case = current
    if case is None:
        yield
        return
    listeners = _events_of(proxy)[0]["listeners"]
    try:
        tap = Tap({net.split(one[side])[1] for one in listeners for side in ("listen", "upstream")})
    except MissingPeer as missing:
        case.results.append(f"not compared: {missing}")
        yield
        return
    with contextlib.closing(tap):
        yield
        seen = _events_of(proxy)
        until = next((unix_time(event["time"]) for event in seen if _is_stopping(event)), time.time())
        packets = [packet for packet in tap.packets() if packet.at < until]
        is_whole = not tap.dropped()
    if not is_whole:
        case.results.append("not compared: the kernel dropped packets")
        return
    is_refused = any(event["event"] == "connection_close" and event["how"] == "error" for event in seen)
    side = "upstream" if is_refused or keylog else "listen"
    ports = {net.split(one[side])[1] for one in listeners}
    packets = [packet for packet in packets if ports.intersection(packet.ports)]
    captured = _causes_in(packets, until, keylog)
    # At its end a proxy says what it had held back, as the end of a capture does.
    if isinstance(proxy, Watched) or (proxy.running and _alarms(captured) - _causes_told(proxy)):
        proxy.stop()
    at_last = _causes_told(proxy)
    try:
        case.results.append(_judged(case, seen, at_last, captured, side))
    except AssertionError:
        for shifted in _with_other_looks(packets, seen, captured):
            with contextlib.suppress(AssertionError):
                case.results.append(_judged(case, seen, at_last, _causes_in(shifted, until, keylog), side))
                return
        raise


def _with_other_looks(
    packets: list[Tapped], seen: list[dict[str, Any]], captured: dict[str, str]
) -> Iterator[list[Tapped]]:
    """What is open is looked at once a second, and what lasts less than that is seen or not by chance.

    A capture's looks count from its first packet. They are moved to when the proxy told what the capture lacks, and
    then through the second, since the log does not show a look that found nothing.
    """
    if packets:
        lacking = {one["cause"]: one for one in reversed(_findings_in(seen)) if one["cause"] not in captured}
        first = packets[0].at
        for look in (*(unix_time(one["time"]) for one in lacking.values()), *(first + n / 10 for n in range(1, 10))):
            yield [Tapped(look - math.ceil(look - first), _NOT_TCP), *packets]


def _alarms(captured: dict[str, str]) -> set[str]:
    return {cause for cause, severity in captured.items() if severity != "info"}


def _causes_told(proxy: Watched | RunningProxy) -> set[str]:
    return {one["cause"] for one in _findings_in(_events_of(proxy))}


def _events_of(proxy: Watched | RunningProxy) -> list[dict[str, Any]]:
    if isinstance(proxy, RunningProxy):
        return proxy.events()
    return [json.loads(events.encode(event)) for event in proxy.events()]


def _findings_in(seen: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [event for event in seen if event["event"] == "finding"]


def _is_stopping(event: dict[str, Any]) -> bool:
    is_own_ending = event.get("from") == "proxy" and not event.get("rule") and event.get("how") != "error"
    return is_own_ending or event["event"] == "stopped"


def _judged(case: Case, seen: list[dict[str, Any]], at_last: set[str], captured: dict[str, str], side: str) -> str:
    kinds = {event["event"] for event in seen}
    told = _findings_in(seen)
    standing = [one for one in {one["id"]: one for one in told}.values() if not one.get("withdrawn")]
    missing = [one for one in standing if one["cause"] not in captured]
    extra = _alarms(captured) - at_last
    if side == "upstream" and "probe" in kinds:
        extra = set()  # a probe dials in wrong ways on purpose
    if not missing and not extra:
        return SAME
    if case.excuse:
        return case.excuse
    if any(one["kind"] == "proxy-stalled" for one in told):
        return "the proxy stood still, so it set aside what it saw"
    if "fault" in kinds and all(one["injected"] for one in missing):
        return "needs a proxy: a rule made the failure, and only the proxy knows that"
    if not extra and all(one["cause"] in _ONLY_INLINE for one in missing):
        return "needs a proxy: the finding is about h2scope itself, or about what only it can ask"
    if not extra and "probe" in kinds and all(one["severity"] == "info" for one in missing):
        return "the same alarms; a probe added a note"
    lacks = [(one["cause"], one["summary"]) for one in missing]
    raise AssertionError(f"a capture of the {side} side lacks {lacks} and adds {extra}; it has {captured}")


def _causes_in(packets: list[Tapped], until: float, keylog: Path | None) -> dict[str, str]:
    """With their severities. A last packet that is not TCP lets the timers run for as long as the proxy's did."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "case.pcap")
        path.write_bytes(as_pcap([*packets, Tapped(until, _NOT_TCP)]))
        account, _ = Reading(keylogs=[str(keylog)] if keylog else []).account_of([str(path)])
    return {one.cause: one.severity for one in sorted(account.findings, key=lambda one: one.severity != "info")}
