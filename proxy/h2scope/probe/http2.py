"""The probe as an HTTP/2 and gRPC client."""

from collections.abc import Callable

import h2.config
import h2.connection
import h2.errors
import h2.events
import h2.exceptions
import trio

from h2scope.diagnosis.facts import PROBE_AGENT, Http2, ProbeCall, Rpc
from h2scope.probe.channel import Channel
from h2scope.wire import grpc
from h2scope.wire.text import wire_text

_LONGEST_BODY = 1 << 20


class Session:
    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.facts = Http2("silent", over_tls=channel.tls is not None)
        self._h2 = h2.connection.H2Connection(h2.config.H2Configuration(validate_inbound_headers=False))
        self._over = False
        self._pings_answered = 0
        self._open: dict[int, Rpc] = {}
        self._sent_at = 0.0

    async def open(self, prefix: bytes = b"") -> Http2:
        """Sends the preface, SETTINGS and a PING."""
        self._h2.initiate_connection()
        await self.channel.send(prefix + self._h2.data_to_send())
        self.facts.ping_s = await self._ping()
        self.facts.reply, self.facts.server = self.channel.reply(), self.channel.server()
        return self.facts

    async def call(self, *requests: ProbeCall, wait: float) -> list[Rpc]:
        """Makes the calls side by side. Those that stay silent are followed by a PING, to tell hung from frozen."""
        limit = max(1, self._h2.remote_settings.max_concurrent_streams)
        if len(requests) > limit:
            return await self.call(*requests[:limit], wait=wait) + await self.call(*requests[limit:], wait=wait)
        self._sent_at = trio.current_time()
        calls = [self._start(request) for request in requests]
        await self._read_until(lambda: not self._open, wait)
        unanswered, self._open = self._open, {}
        waited = trio.current_time() - self._sent_at
        outcome_is_silence = not self._over
        ping_answered = await self._ping() is not None if unanswered and outcome_is_silence else None
        for stream, call in unanswered.items():
            call.outcome = "silent" if outcome_is_silence else "closed"
            call.seconds, call.ping_answered = waited, ping_answered
            self._attempt(self._h2.reset_stream, stream, h2.errors.ErrorCodes.CANCEL)
        return calls

    def _start(self, request: ProbeCall) -> Rpc:
        call = Rpc("closed", 0.0, timeout=request.timeout)
        headers = [
            (":method", "POST"),
            (":scheme", "https" if self.facts.over_tls else "http"),
            (":path", request.method),
            (":authority", self.channel.endpoint.authority),
            ("content-type", "application/grpc"),
            ("te", "trailers"),
            ("user-agent", PROBE_AGENT),
            *([("grpc-timeout", f"{round(request.timeout * 1000)}m")] if request.timeout else []),
            *request.metadata,
        ]
        stream = self._h2.get_next_available_stream_id()
        if self._attempt(self._h2.send_headers, stream, headers):
            self._attempt(self._h2.send_data, stream, grpc.message(request.message), True)
            self._open[stream] = call
        return call

    async def _ping(self) -> float | None:
        started, before = trio.current_time(), self._pings_answered
        self._attempt(self._h2.ping, b"h2scope" + bytes((before,)))
        await self._read_until(lambda: self._pings_answered > before, self.channel.endpoint.patience)
        return trio.current_time() - started if self._pings_answered > before else None

    @staticmethod
    def _attempt(action: Callable[..., None], *arguments: object) -> bool:
        try:
            action(*arguments)
        except h2.exceptions.H2Error:
            return False
        return True

    async def _read_until(self, done: Callable[[], bool], seconds: float) -> None:
        with trio.move_on_after(seconds):
            while not self._over:
                await self.channel.send(self._h2.data_to_send())
                if done():
                    return
                data = await self.channel.receive()
                self._over = not data or self.channel.reply() in ("http1", "tls")
                try:
                    for event in self._h2.receive_data(data):
                        self._handle(event)
                except (h2.exceptions.H2Error, ValueError):
                    self._over = True

    def _handle(self, event: h2.events.Event) -> None:
        if isinstance(event, h2.events.RemoteSettingsChanged):
            self.facts.settings |= {int(key): change.new_value for key, change in event.changed_settings.items()}
        elif isinstance(event, h2.events.PingAckReceived):
            self._pings_answered += 1
        elif isinstance(event, h2.events.ConnectionTerminated):
            self.facts.goaway = int(event.error_code or 0), wire_text(event.additional_data or b"")
            self._over = True
        elif (stream := getattr(event, "stream_id", 0)) in self._open:
            self._handle_on_stream(event, stream, self._open[stream])

    def _handle_on_stream(self, event: h2.events.Event, stream: int, call: Rpc) -> None:
        if isinstance(event, h2.events.ResponseReceived | h2.events.TrailersReceived):
            _read_headers(call, {bytes(name): bytes(value) for name, value in event.headers})
        elif isinstance(event, h2.events.DataReceived):
            call.body += event.data[: _LONGEST_BODY - len(call.body)]
            self._h2.acknowledge_received_data(event.flow_controlled_length, stream)
        elif isinstance(event, h2.events.StreamEnded | h2.events.StreamReset):
            if isinstance(event, h2.events.StreamReset):
                call.outcome, call.code = "reset", int(event.error_code)
            else:
                call.outcome = "status" if call.status >= 0 else "http"
            call.body = call.body[grpc.PREFIX_SIZE :] if call.ok else b""
            call.seconds = trio.current_time() - self._sent_at
            del self._open[stream]


def _read_headers(call: Rpc, headers: dict[bytes, bytes]) -> None:
    def number(name: bytes, default: int) -> int:
        value = headers.get(name, b"")
        return int(value) if value.isdigit() and len(value) < 6 else default

    call.http_status = number(b":status", call.http_status)
    call.status = number(b"grpc-status", call.status)
    call.message = grpc.decode_status_text(headers.get(b"grpc-message", b""))
    names = [wire_text(headers[name], 100) for name in (b"server", b"via") if name in headers]
    call.server = call.server or ", ".join(names)
