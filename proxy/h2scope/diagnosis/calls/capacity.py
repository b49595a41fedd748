"""Calls that wait for a stream slot or for flow-control window."""

from h2scope.diagnosis.calls.sizes import DEFAULT_MESSAGE_LIMIT
from h2scope.diagnosis.cause import Cause, Kind, Verdict, rival
from h2scope.diagnosis.detector import Answer, Desk, Detector, explains
from h2scope.diagnosis.signs import Sign, ends
from h2scope.state.observations import AboutCall, Failed, SeenLink, StillOpen, Waiting
from h2scope.state.units import counted, format_duration, format_size
from h2scope.wire import codes, frames

_FULL_FOR = 1.0
_STALLED_FOR = 3.0
# A timer that ends a stalled stream can be shorter than that.
_STALLED_AT_END = 0.5
_LASTS = 30.0


def _slots(link: SeenLink) -> int:
    return link.upstream.settings.get(codes.MAX_CONCURRENT_STREAMS, frames.MAX_STREAM_ID)


def _ids_left(link: SeenLink) -> int:
    return (frames.MAX_STREAM_ID - link.last_stream_id) // 2


def _came_early(call: Failed) -> bool:
    return call.opened_at <= call.link.upstream.first_byte_at


def _found_no_slot(call: Failed) -> bool:
    return call.link.calls > _slots(call.link) and (_came_early(call) or call.link.open_calls >= _slots(call.link) - 1)


def _full_for(seen: StillOpen) -> float:
    """A busy client also keeps every slot full, but with ever new calls."""
    if seen.link.open_calls < _slots(seen.link) or seen.link.closed_by is not None:
        return 0.0
    return seen.at - (seen.newest[1] if seen.newest else seen.link.opened_at)


def _full_evidence(seen: StillOpen) -> list[str]:
    return [
        f"MAX_CONCURRENT_STREAMS is {_slots(seen.link)}, and no slot has come free for "
        f"{format_duration(_full_for(seen))}",
        *([f"the latest to take one was {seen.newest[0]}"] if seen.newest else []),
        "a call that waits never reaches the wire, so h2scope cannot see whether any does",
        seen.link.client_line,
    ]


# fmt: off
STREAM_LIMIT = Kind("stream-limit", "warning",
    "A connection has no room for another stream, so new calls are refused, or wait unseen inside the client.",
    "Raise the limit ({max-streams}), or spread long streams over more connections.")
ROWS = [
    Cause("stream-refused", STREAM_LIMIT,
        "A refused call never ran and is safe to retry; {no-retry|not every client does so by itself}. Or raise the "
        "limit "
        "({max-streams}).",
        when=ends("rst_stream", by="upstream", code="REFUSED_STREAM", also=_found_no_slot), key="refused",
        summary=lambda call: f"{call.sender} refused {call.method}: it allows {counted(_slots(call.link), 'stream')} "
        "at once",
        evidence=lambda call: call.lines() + ["the client opened it before it had heard of the "
        "limit"] * _came_early(call)),
    Cause("stream-ids-running-out", STREAM_LIMIT,
        "Have the connection replaced before the ids run out: set a maximum connection age on the server, or upgrade "
        "a client that does not reconnect by itself.",
        when=Sign(StillOpen, lambda seen: _ids_left(seen.link) < 1 << 23), confidence="certain", key="ids", count=0,
        summary=lambda seen: f"the client has only {counted(_ids_left(seen.link), 'stream id')} left on one connection",
        evidence=["its latest stream is {link.last_stream_id}"]),
    Cause("stream-slots-full", STREAM_LIMIT,
        when=Sign(StillOpen, lambda seen: _full_for(seen) >= _FULL_FOR), evidence=_full_evidence, count=0, lasts=_LASTS,
        summary=lambda seen: f"all {counted(_slots(seen.link), 'stream slot')} that {seen.link.server} allows on a "
        "connection are taken, so further calls wait inside the client"),
]
FLOW_STALL = Kind("flow-stall", "warning",
    "A stream's or a connection's window has been at zero for 3 s. The side that is named has stopped reading.",
    "The receiving application must read this stream or cancel it; look for a consumer that is blocked. If the "
    "receiver is a proxy, the one that has stopped is behind it.")
NO_WINDOW_RETURNED = Cause("window-never-returned", FLOW_STALL,
    "Either the receiver has stopped reading, or it miscounts windows. If its application is waiting for data, "
    "upgrade its HTTP/2 library or that hop.")
# fmt: on


class FlowStalls(Detector):
    def __init__(self, desk: Desk) -> None:
        super().__init__(desk)
        self._said_at: dict[str, float] = {}

    @explains(Failed)
    def ended(self, call: Failed) -> Answer:
        return _stall(call, _STALLED_AT_END) if call.ending.how == "rst_stream" else None

    @explains(Waiting)
    def waiting(self, call: Waiting) -> Answer:
        """Once a round for each listener."""
        if self._said_at.get(call.link.listener.name) == call.at:
            return []
        if stall := _stall(call, _STALLED_FOR, count=0, lasts=_LASTS):
            self._said_at[call.link.listener.name] = call.at
        return stall


def _stall(call: AboutCall, patience: float, count: int = 1, lasts: float | None = None) -> list[Verdict] | None:
    link = call.link
    for half, sender, receiver in (
        (call.response, link.upstream, link.client),
        (call.request, link.client, link.upstream),
    ):
        window, silence = receiver.initial_window + half.credit, call.at - half.last_at
        if half.ended or not half.bytes or silence < patience or min(window, sender.send_window) > 0:
            continue
        where = f"on {call.method}" if window <= 0 else "on the whole connection"
        summary = f"{link.name_of(receiver.side)} has stopped reading {where}, so the {sender.side} cannot send"
        evidence = [
            f"after {format_size(half.bytes)} on stream {call.id}, the stream's window is {max(0, window)} and the "
            f"connection's {max(0, sender.send_window)}; nothing has moved for {format_duration(silence)}",
            *call.lines(),
        ]
        # A receiver that has never returned any window may not know how to.
        never_returned = half.bytes == receiver.initial_window and half.message_left > 0 and half.messages <= 1
        cause = NO_WINDOW_RETURNED if never_returned or window > 0 else FLOW_STALL
        return [cause.seen(summary, evidence, key=receiver.side, count=count, lasts=lasts)]
    return None


def _starves(call: Waiting) -> object:
    is_large = call.response.message_size >= DEFAULT_MESSAGE_LIMIT and call.response.message_left
    return is_large and call.beside and not call.long_lived


# fmt: off
STARVED = Cause("large-response-beside-stream", FLOW_STALL,
    "If events come late, read in pages or give watches their own connection. {separate-port}",
    when=Sign(Waiting, _starves), severity="info", confidence="possible", key="starved", count=0, rivals=[
        rival("large-response-beside-stream", "the stream's messages wait behind it",
            "compare when they are sent and received"),
        rival("no-harm", "the stream has nothing to send meanwhile", "see whether its client misses anything")],
    summary="a {response.message_size:size} response to {method} shares its connection with {beside}, and may delay it",
    evidence=["it has been under way for {age:duration}"])
