"""All that can be measured of a call, and so all that a timer, a quota or a limit can be about."""

import math
from collections.abc import Callable
from typing import NamedTuple

from h2scope.state.observations import AboutCall
from h2scope.state.units import format_duration, format_size, parse_duration, parse_size


class Unit(NamedTuple):
    show: Callable[[float], str]
    parse: Callable[[str], float]


SECONDS = Unit(lambda seconds: format_duration(round(seconds, 1)), parse_duration)
BYTES = Unit(lambda size: format_size(round(size)), parse_size)
COUNT = Unit(lambda count: f"{count:.0f}", int)


class Measure(NamedTuple):
    # For the manual, and for a finding: when a call ended at such a value.
    title: str
    words: str = ""
    unit: Unit = COUNT
    # None if no single call shows it. It gives 0 where it does not apply.
    read: Callable[[AboutCall], float] | None = None

    def tell(self, value: float) -> str:
        return self.words.format(self.unit.show(value))


# fmt: off
MEASURES = {
    "idle": Measure("silence both ways", "after {} of silence", SECONDS, lambda call: call.idle),
    "response": Measure("silence of the response", "after {} without a byte of response", SECONDS,
        lambda call: call.response_silence),
    "request": Measure("silence of an open request", "after {} without a byte from the client", SECONDS,
        lambda call: 0 if call.request.ended else call.request_silence),
    "age": Measure("a call's age", "at the age of {}", SECONDS, lambda call: call.age),
    "connection-idle": Measure("a connection's silence", "after {} of silence", SECONDS,
        lambda call: call.link.silence_before_close if call.link.closed_by else call.idle),
    "connection-age": Measure("a connection's age", "at the age of {}", SECONDS,
        lambda call: call.at - call.link.opened_at),
    "request-total": Measure("all that the client sent on a call", "after {} from the client", BYTES,
        lambda call: 0 if call.joined_late else call.request.bytes),
    "response-total": Measure("all of a call's response", "after {} of response", BYTES,
        lambda call: 0 if call.joined_late else call.response.bytes),
    "calls": Measure("the calls that a connection has carried", "as call {} of its connection", COUNT,
        lambda call: call.number),
    "request-message": Measure("one message of the client's", "with a request of {}", BYTES,
        lambda call: call.request.message_size or (0 if call.grpc else call.request.bytes)),
    "response-message": Measure("one message of the server's", "with a response of {}", BYTES,
        lambda call: call.response.message_size),
    "request-headers": Measure("a request's headers", "with {} of request headers", BYTES,
        lambda call: call.request.header_bytes),
    "response-headers": Measure("a response's headers or trailers", "with {} of response headers", BYTES,
        lambda call: call.response.header_bytes),
    "streams": Measure("the calls open on one connection", "with {} calls open on its connection", COUNT,
        lambda call: call.siblings),
    "open-calls": Measure("all open calls", "with {} calls open", COUNT, lambda call: call.crowd),
    "connections": Measure("open connections", "on a connection that was one of {}", COUNT,
        lambda call: call.link.crowd),
    "workers": Measure("the calls that are worked on at once"),
    "rate": Measure("the rate of calls"),
    "pings": Measure("the pace of PINGs"),
    "ping-answer": Measure("the wait for a PING's answer"),
    "resets": Measure("the number of resets"),
    "other": Measure("something else"),
}
# fmt: on
CLOCKS = ("idle", "response", "request", "age")
_READERS = {name: measure.read for name, measure in MEASURES.items() if measure.read}


def readings_of(call: AboutCall, *names: str) -> dict[str, float]:
    """Of these measures, or of all: those that apply and are known."""
    readers = [(name, _READERS[name]) for name in names if name in _READERS] if names else _READERS.items()
    return {name: value for name, read in readers if (value := read(call)) and math.isfinite(value)}
