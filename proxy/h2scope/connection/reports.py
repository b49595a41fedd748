"""The core's state, written down as events."""

import re
from itertools import islice

from h2scope import events
from h2scope.connection import routine
from h2scope.events import OpenStream, Sender, Side, Traffic
from h2scope.state.endings import Ending
from h2scope.state.link import Link
from h2scope.state.observations import SentGoaway
from h2scope.state.scope import Scope
from h2scope.state.stream import Half, Stream
from h2scope.wire import codes, frames
from h2scope.wire.clients import Library
from h2scope.wire.text import wire_text

LISTED_STREAMS = 100
# W3C Trace Context: a version, the trace's id, the parent's id and flags. An id of zeros is invalid.
_TRACEPARENT = re.compile(rb"(?!ff)[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-[0-9a-f]{16}-[0-9a-f]{2}")


def open_streams(link: Link, now: float) -> list[OpenStream]:
    return [
        OpenStream(
            stream=stream.id,
            method=stream.method,
            age_s=_seconds(now - stream.opened_at),
            method_inferred=stream.is_inferred(),
            joined_late=stream.is_late(),
        )
        for stream in islice(link.streams.values(), LISTED_STREAMS)
    ]


def reset_event(
    link: Link,
    library: Library,
    stream_id: int,
    stream: Stream | None,
    by: Sender,
    code: int,
    now: float,
    rule: str | None,
    to: Side | None,
    tidying: bool,
) -> events.RstStream:
    reason: str | None
    after_end = stream_id not in link.streams
    if by == "proxy":
        is_routine, reason = tidying, "closes the other half of a call that a fault ended" if tidying else None
    else:
        is_routine, reason = routine.explain_reset(link, stream_id, stream, after_end or tidying, by, code, now)
    event = events.RstStream(
        from_=by,
        stream=stream_id,
        code=codes.error_name(code),
        code_value=code,
        method=None,
        routine=is_routine,
        age_s=None,
        after_end=after_end,
        since_client_goaway_s=_since_client_goaway(link, now),
        reason=reason,
        user_agent=link.client.software or None,
        server=_server(link),
        rule=rule,
        to=to,
    )
    if stream is not None:
        event.method = stream.method
        event.age_s = _seconds(now - stream.opened_at)
        event.request = _traffic(stream.request, now)
        event.response = _traffic(stream.response, now)
        event.request_open = not stream.request.ended
        event.response_started = stream.response.started
        event.after_trailers = stream.status >= 0 or (tidying and by == "upstream")
        event.timeout_s = _seconds(stream.timeout) or None
        if stream.grpc and not after_end and not event.after_trailers and by != "client" and to != "upstream":
            event.client_reports = library.report_of_reset(code)
        if stream.doubts is not None:
            event.method = None if stream.method == codes.UNKNOWN_METHOD else stream.method
            event.method_inferred = stream.doubts.method_inferred
        if stream.is_late():
            event.joined_late = True
            event.age_s = event.request_open = event.response_started = None
    return event


def goaway_event(
    link: Link, library: Library, side: Side, sent: SentGoaway, refused: list[Stream], now: float
) -> events.Goaway:
    accepted = len(link.streams) - len(refused)
    to_client = side == "upstream"
    return events.Goaway(
        from_=side if sent.rule is None else "proxy",
        code=codes.error_name(sent.code),
        code_value=sent.code,
        last_stream=sent.last_stream,
        debug=sent.debug,
        routine=sent.rule is None
        and routine.goaway_is_routine(side, sent.code, sent.debug, len(refused), not link.streams),
        open_streams=open_streams(link, now),
        open_count=len(link.streams),
        refused_streams=[stream.id for stream in refused[:LISTED_STREAMS]],
        refused_count=len(refused),
        age_s=0.0 if link.joined_late else _seconds(now - link.opened_at),
        silence_s=_seconds(now - link.last_call_at),
        since_client_goaway_s=_since_client_goaway(link, now),
        client_reports=library.report_of_goaway(sent.code, accepted, len(refused)) if to_client else None,
        user_agent=link.client.software or None,
        rule=sent.rule,
        to=None if sent.rule is None else "client" if to_client else "upstream",
    )


def call_event(scope: Scope, link: Link, stream: Stream, ending: Ending) -> events.Call:
    now = ending.at
    return events.Call(
        stream=stream.id,
        method=stream.method,
        status=codes.status_name(ending.status),
        message=ending.message,
        started=scope.timestamp(stream.opened_at),
        duration_s=_seconds(now - stream.opened_at),
        ended=ending.how,
        from_=ending.by,
        routine=ending.routine,
        request=_traffic(stream.request, now),
        response=_traffic(stream.response, now),
        request_open=not stream.request.ended,
        response_started=ending.answered,
        code=None if ending.code is None else codes.error_name(ending.code),
        code_value=ending.code,
        http_status=stream.http_status if stream.http_status not in (0, 200) or ending.how == "http" else None,
        grpc=stream.grpc,
        protocol="http1" if link.client.speaks == "http1" else "h2",
        timeout_s=_seconds(stream.timeout) or None,
        since_client_goaway_s=_since_client_goaway(link, now),
        detail={**(stream.detail or {}), "prefix": stream.prefix}
        if stream.prefix and scope.key_depth
        else stream.detail or {},
        user_agent=stream.caller.agent or None,
        server=_server(link),
        frames=[] if ending.went_well() else frames.recent_frames(link.frames, stream.id, stream.opened_at),
        rule=ending.rule,
        client=link.client.address,
        client_subject=stream.caller.subject or None,
        trace_id=_trace_id(stream.traceparent) if stream.traceparent else None,
        request_id=wire_text(stream.request_id) if stream.request_id else None,
        method_inferred=stream.is_inferred(),
        status_inferred=stream.doubts is not None and stream.doubts.status_inferred,
        joined_late=stream.is_late(),
    )


def is_tapped(scope: Scope, link: Link, stream: Stream, now: float) -> bool:
    """Whether a tap will take this call's event. One that is full only counts the call, which costs next to nothing."""
    wanting = [tap for tap in scope.taps if tap.wants(link, stream, now)]
    if True in [tap.has_room() for tap in wanting]:
        return True
    for tap in wanting:
        tap.miss()
    return False


def tell_taps(scope: Scope, link: Link, stream: Stream, ending: Ending) -> None:
    line = b""
    for tap in scope.taps:
        if not tap.wants(link, stream, ending.at):
            continue
        if not tap.has_room():
            tap.miss()
            continue
        if not line:
            event = call_event(scope, link, stream, ending)
            scope.stamp(event, ending.at, link)
            line = events.encode(event)
        tap.put(line)


def close_event(link: Link, cut: list[OpenStream], cut_count: int) -> events.ConnectionClose:
    assert link.closed_by is not None and link.closed_how is not None
    return events.ConnectionClose(
        client=link.client.address,
        upstream=link.upstream.address,
        from_=link.closed_by,
        how=link.closed_how,
        protocol=link.protocol,
        inspection=link.inspection,
        routine=routine.close_is_routine(link, cut_count),
        age_s=0.0 if link.joined_late else _seconds(link.closed_at - link.opened_at),
        silence_s=_seconds(link.silence_before_close),
        client_bytes=link.client.bytes,
        upstream_bytes=link.upstream.bytes,
        calls=link.calls,
        streams_cut=cut,
        streams_cut_count=cut_count,
        error=link.error,
        tls=link.client.tls,
        upstream_tls=link.upstream.tls,
        user_agent=link.client.software or None,
        rule=link.rule,
        joined_late=link.joined_late,
    )


def _trace_id(traceparent: bytes) -> str | None:
    found = _TRACEPARENT.match(traceparent)
    return found[1].decode() if found else None


def _traffic(half: Half, now: float) -> Traffic:
    return Traffic(bytes=half.bytes, messages=half.messages, silence_s=_seconds(now - half.last_at))


def _since_client_goaway(link: Link, now: float) -> float | None:
    return None if link.client.goaway is None else _seconds(now - link.client.goaway.at)


def _server(link: Link) -> str | None:
    return link.upstream.software or link.upstream.via or None


def _seconds(value: float) -> float:
    return round(value * 1e6) / 1e6
