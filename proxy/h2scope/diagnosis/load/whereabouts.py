"""Where the time of slow calls went, as far as the wire and a probe show."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from h2scope.diagnosis.cause import Cause, Kind, rival
from h2scope.diagnosis.facts import ProbeFacts
from h2scope.diagnosis.load.servers import SlowCall, Slowdown
from h2scope.events import Candidate
from h2scope.state.load import LARGE, LOCAL, PING, QUICK, READ, WRITE, LongCall
from h2scope.state.units import counted, format_duration, format_size

_MIB = 1 << 20
_SHORTEST_QUEUE = 4

_IN_THE_SERVER = rival("server-work", "the server, or something that it waits for, takes longer over its work",
    "read its log and its CPU use at this time")  # fmt: skip
_ON_THE_WAY = rival("slow-network", "the network or a hop on the way is slow", "ping its machine from this one")
_IN_THE_QUORUM = rival("slow-disk-or-quorum", "it waits for a leader or a disk that is slow, or that stands still",
    "time a call to each member by itself")  # fmt: skip
_QUEUED = rival("slow-queue", "calls wait their turn in the server", "see whether one call at a time is quick")

# fmt: off
SLOW_CALLS = Kind("slow-calls", "warning",
    "A method has become much slower than it was, or is much slower at one etcd member than at the others. A method "
    "that is always slow raises nothing, and neither does a call that is meant to wait. One stall alone is `info`, "
    "unless the whole server stood still. See [Slow calls](load.md#slow-calls).",
    "`h2scope tail --slower-than 100ms` shows the slow calls, and `h2scope top --for 10s` who loads the server.",
    confidence="possible", lasts=30, rivals=[_IN_THE_SERVER, _ON_THE_WAY])
IN_THE_SERVER = Cause("slow-server-work", SLOW_CALLS,
    "Read the server's log and its CPU use at this time ({slow-log}). If the upstream is a proxy, the time goes "
    "behind it. `h2scope tail --slower-than 100ms` shows the slow calls.")
HERE_OR_QUORUM = Cause("slow-server-or-quorum", SLOW_CALLS,
    "These calls need the leader, so check every member and not only this one ({slow-commit}).", confidence="possible",
    rivals=[_IN_THE_SERVER, _IN_THE_QUORUM])
NETWORK = Cause("slow-network", SLOW_CALLS,
    "Measure the way from this machine to the upstream with ping or mtr, and look at any hop or tunnel on it. If the "
    "way is quick, the upstream's whole process is short of CPU.")
PAUSES = Cause("server-pauses", SLOW_CALLS,
    "Look at that server's machine: a CPU limit that throttles it, swapping, a paused container or VM. If it runs "
    "without pauses, look for packet loss on the way to it.", confidence="possible", rivals=[
        rival("server-pauses", "its whole process stops: it is throttled, swapped out or paused",
            "look at its cgroup's cpu.stat, and at the steal time and the swapping of its machine"),
        rival("packet-loss", "the network to it drops out", "compare the retransmissions in `ss -ti` with another's")])
DISK_OR_QUORUM = Cause("slow-disk-or-quorum", SLOW_CALLS,
    "A write waits for the disks of the leader and of a quorum, and for the network between them. Check both on every "
    "member ({slow-commit}).")
QUEUE = Cause("slow-queue", SLOW_CALLS,
    "The server gets more calls than it can serve at once. `h2scope top --for 10s` shows who sends them. Have that "
    "client send fewer at a time, or give the server more capacity.")
MAYBE_QUEUE = Cause("slow-queue-or-server", QUEUE, confidence="possible", rivals=[_QUEUED, _IN_THE_SERVER])
LARGE_TRANSFER = Cause("slow-large-transfer", SLOW_CALLS,
    "Have that client ask for less at a time ({page-size}). `h2scope tail --slower-than 100ms` shows its calls.")
SLOW_READER = Cause("slow-client-reading", SLOW_CALLS,
    "The server is waiting for that client, so look there: for a blocked thread, a lack of CPU, or a small HTTP/2 "
    "window on a slow network.")
SLOW_SENDER = Cause("slow-request", SLOW_CALLS, "Look at that client and at the network to it first.",
    confidence="possible", rivals=[
        rival("slow-request", "the client, or the network to it, is slow to send", "time a call from another machine"),
        rival("server-not-reading", "the server is slow to read", "see whether other clients' requests are slow too")])
SLOW_RESPONSE = Cause("slow-response", SLOW_CALLS, confidence="possible", rivals=[
    rival("slow-client-reading", "the client is slow to read its socket", "look at its Recv-Q with `ss -tn`"),
    _ON_THE_WAY, _IN_THE_SERVER])
UNDER_LOAD = Cause("slow-under-heavy-calls", SLOW_CALLS,
    "Stop or slow down the client that the finding `heavy-calls` names, and see whether the times come back.")
# fmt: on


class Whereabouts(NamedTuple):
    cause: Cause
    # A clause for the summary, if anything is known.
    words: str = ""
    evidence: tuple[str, ...] = ()
    candidates: tuple[Candidate, ...] = ()


def whereabouts(slow: Slowdown, probe: ProbeFacts | None) -> Whereabouts:
    """`probe` is one that was made during the slowdown."""
    return next(_explanations(slow, probe))


def _explanations(slow: Slowdown, probe: ProbeFacts | None) -> Iterator[Whereabouts]:
    """The first counts. What one call's own frames show comes before what is drawn from other traffic."""
    server = slow.server
    unread = _most(slow, lambda one: one.call.starved * 2 >= one.call.seconds)
    large = _most(slow, lambda one: one.call.size >= max(LARGE, 4 * one.second.habit.usual_size))
    # Any large response runs out of window now and then.
    if unread and not (large and unread.size >= 4 * _MIB * unread.seconds):
        line = f"for {_part(unread.starved, unread)}, the client had left the server no flow-control window"
        yield Whereabouts(SLOW_READER, f"the client {unread.caller} is slow to read its responses", (line,))
    if large:
        under = f" under {large.prefix}" if large.prefix else ""
        yield Whereabouts(LARGE_TRANSFER, f"the slow ones carry {format_size(large.size)}{under} for {large.caller}")
    if sent := _most(slow, lambda one: one.call.sending * 2 >= one.call.seconds):
        line = f"the request was still on its way for {_part(sent.sending, sent)}"
        yield Whereabouts(SLOW_SENDER, f"the requests of {sent.caller} are slow to arrive", (line,))
    queued = _most(slow, _waited_its_turn)
    in_line = () if queued is None else (f"{counted(queued.overtaken, 'other call')} ended while one of them waited",)
    if queued and server.rate >= 1.5 * server.calm_rate:
        line = f"it now serves {server.rate:,.0f} calls a second, and served {server.calm_rate:,.0f} before"
        yield Whereabouts(QUEUE, "they wait in a queue", (*in_line, line))
    yield from _on_the_way(slow, probe)
    if queued:
        yield Whereabouts(MAYBE_QUEUE, "they seem to wait in a queue", in_line)
    if got := _most(slow, lambda one: one.call.receiving * 2 >= one.call.seconds and one.call.size >= LARGE):
        line = f"a response of {format_size(got.size)} was on its way for {_part(got.receiving, got)}"
        yield Whereabouts(SLOW_RESPONSE, "their responses begin in time, and are slow to pass", (line,))
    yield from _in_the_commit(slow, probe)
    # A pause can begin just after a call has arrived, but not after nearly every one.
    awake = [own for own in slow.sample if server.was_quick(own, PING) or (slow.is_steady and server.was_awake(own))]
    if len(awake) >= max(2, len(slow.sample) // 2 if slow.is_steady else 0) and not (slow.late or slow.halts):
        line = (
            f"it answered a PING or a health check in under {format_duration(QUICK)} while {len(awake)} of them waited"
        )
        cause = HERE_OR_QUORUM if _needs_others(slow) else IN_THE_SERVER
        yield Whereabouts(cause, "PINGs are quick, so the time does not go on the way there", (line,))
    yield Whereabouts(SLOW_CALLS, candidates=(*SLOW_CALLS.rivals, _IN_THE_QUORUM) if _needs_others(slow) else ())


def _needs_others(slow: Slowdown) -> bool:
    return {one.track.work for one in slow.calls} <= {WRITE, READ}


def _on_the_way(slow: Slowdown, probe: ProbeFacts | None) -> Iterator[Whereabouts]:
    quick, late, seconds = _pings(slow)
    added = sum(one.call.seconds - one.second.habit.usual for one in slow.calls) / len(slow.calls)
    words = "PINGs are slow too, so the time goes on the network and not in the server's work"
    if slow.is_steady and late >= max(2, 9 * quick) and seconds / late >= 0.4 * added:
        yield Whereabouts(NETWORK, words, (f"{counted(late, 'PING')} took {format_duration(seconds / late)} each",))
    if slow.stops_whole:
        line = f"in {len(slow.late)} of {counted(len(slow.sample), 'stall')}, a PING that needs no work waited too"
        yield Whereabouts(PAUSES, "it then answers nothing at all", (halts_line(slow.halts) if slow.halts else line,))
    probed = probe.http2.ping_s if probe and probe.http2 else None
    if slow.is_steady and probed and not quick and probed >= max(QUICK, 0.4 * added):
        yield Whereabouts(NETWORK, words, (f"probe: a PING took {format_duration(probed)}",))


def _in_the_commit(slow: Slowdown, probe: ProbeFacts | None) -> Iterator[Whereabouts]:
    if not _needs_others(slow):
        return
    others = [LOCAL] if any(one.track.work == READ for one in slow.calls) else [LOCAL, READ]
    words = "reads that need no commit stay quick, so the time goes to the disk or the quorum"
    passed = [call for call in slow.sample if slow.server.was_quick(call, *others)]
    if len(passed) * 2 >= len(slow.sample) or (slow.is_steady and len(passed) >= 2):
        yield Whereabouts(DISK_OR_QUORUM, words, (f"such reads were answered while {len(passed)} of them waited",))
    took = probe.survey.times_of_work() if probe and probe.survey else {}
    local, write = took.get(LOCAL, 0.0), took.get(WRITE, 0.0)
    if local and write >= max(2 * QUICK, 5 * local):
        line = f"probe: a local read took {format_duration(local)}, and a commit {format_duration(write)}"
        yield Whereabouts(DISK_OR_QUORUM, words, (line,))


def halts_line(halts: Sequence[LongCall]) -> str:
    longest = format_duration(max(halt.seconds for halt in halts))
    return f"probe: {counted(len(halts), 'health check')} of ours stalled there, for up to {longest}"


def _waited_its_turn(one: SlowCall) -> bool:
    """The server finished others at about its usual pace meanwhile."""
    call = one.call
    return call.overtaken >= _SHORTEST_QUEUE and call.seconds <= 2 * one.second.habit.usual * (call.overtaken + 1)


def _most(slow: Slowdown, holds: Callable[[SlowCall], bool]) -> LongCall | None:
    """The latest call for which it holds, if it does for those that have most of the time."""
    found = [one.call for one in slow.calls if holds(one)]
    is_most = sum(call.seconds for call in found) * 2 >= sum(one.call.seconds for one in slow.calls)
    return max(found, key=lambda call: call.ended_at) if is_most else None


def _pings(slow: Slowdown) -> tuple[int, int, float]:
    """In the rounds that lie wholly within it: how many were quick, how many were not, and the time of those."""
    rounds = [timing for at, timing in slow.server.pings if at >= slow.began_at + 1]
    buckets = [own for timing in rounds for own in zip(timing.calls, timing.seconds, strict=True)]
    late = [(calls, seconds) for calls, seconds in buckets if seconds >= calls * QUICK]
    count = sum(calls for calls, _ in late)
    return sum(calls for calls, _ in buckets) - count, count, sum(seconds for _, seconds in late)


def _part(seconds: float, call: LongCall) -> str:
    return f"{format_duration(seconds)} of one call's {format_duration(call.seconds)}"
