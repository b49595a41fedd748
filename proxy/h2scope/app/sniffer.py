"""`h2scope sniff`: a capture is followed while it is written. It opens no socket but the admin port."""

import math
import sys
import time
from collections.abc import Collection, Iterator, Sequence
from time import monotonic

import trio

from h2scope import events
from h2scope.app.inlet import Inlet
from h2scope.app.loop_health import LagTimer, TurnTimer
from h2scope.app.memory import memory_limit
from h2scope.app.station import Station, scope_of
from h2scope.builtin import CATALOGUE
from h2scope.capture.blindness import Blindness
from h2scope.capture.files import CaptureFile, Packet
from h2scope.capture.findings import CaptureDiagnosis
from h2scope.capture.follower import HELD_BY_ONE, MOST_SERVERS, Bounds, Follower
from h2scope.capture.lull import Lull
from h2scope.capture.preamble import Preamble
from h2scope.capture.tls.keylog import KeyLog
from h2scope.config.errors import ConfigError
from h2scope.config.model import Config
from h2scope.diagnosis.detector import Patience
from h2scope.explain.memory import MemoryGauge
from h2scope.outputs.metrics import CaptureStatus
from h2scope.rules.book import RuleBook
from h2scope.state.limits import MIB
from h2scope.state.units import counted, format_duration, format_size

_MOST_GROWTH = 512 * MIB
_TURN = 0.01
_LOOK_INTERVAL = 0.2
# tcpdump -U writes each packet by itself. After a small read, more are let gather.
_SMALL_READ, _GATHER = 16_384, 0.002
# Ctrl-C reaches the capturing program too, which then writes what it still has.
_LAST_WORDS = 0.3
_HALF_WRITTEN_FOR = 5.0
_DROPPED = "the capturing program dropped them"
_UNREADABLE = "h2scope cannot read their link type"
_HALF_WRITTEN = (
    "The input stopped in the middle of a packet, so the timers waited for the rest. If this is tcpdump, give it -U."
)
_NOT_WRITTEN = (
    "Nothing seems to be writing this file, so the timers wait until it grows. Ctrl-C gives the summary, and "
    "`h2scope explain` gives an account of a finished capture."
)


class Sniffer(Station):
    """Making one opens every file and binds the admin port, so that what the user can get wrong fails here."""

    def __init__(self, config: Config, path: str, ports: Collection[int], keylogs: Sequence[str]) -> None:
        # Why the input could not be read to its end.
        self.failure: ConfigError | None = None
        scope, keys, limits = scope_of(config), KeyLog(keylogs), config.limits
        self._inlet = Inlet(path)
        self._preamble = Preamble(self._inlet.name)
        self._file = CaptureFile(on_secrets=keys.add)
        self._ports = ports
        self._lull = Lull(monotonic(), monotonic())
        interpreter = CATALOGUE.interpreter(scope)
        bounds = Bounds(MOST_SERVERS, limits.connections, HELD_BY_ONE, limits.total_buffer_bytes // 2, sys.maxsize)
        memory = MemoryGauge(min(_MOST_GROWTH, (memory_limit() or sys.maxsize) // 2))
        self._follower = Follower(interpreter, ports, bounds, memory, keys)
        self._vetting = CaptureDiagnosis(scope, self._follower, Patience(config.restart_time, config.member_down_time))
        self._notes: dict[object, str] = {}
        self._said: dict[object, str] = {}
        self._told_lost = {_DROPPED: 0, _UNREADABLE: 0}
        self._turn_ends = 0.0
        self._stop_reading_at = math.inf
        # If packets are there already, even `ready` is dated by the capture's clock.
        self._first_packets = self._packets_in(self._inlet.read())
        if self._file.damage and not self._first_packets:
            raise self._damage()
        rules = RuleBook(scope, "off", CATALOGUE.shapes)
        super().__init__(config, interpreter, rules, self._vetting, self._now, self._status)
        scope.clock_offset = (self._first_packets[0].at if self._first_packets else time.time()) - self._started_at
        self._open()

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        follower = self._follower
        try:
            async with trio.open_nursery() as nursery:
                self._announce(self._make_ready([]))
                self._start_tasks(nursery)
                nursery.start_soon(self._watch_loop)
                task_status.started()
                try:
                    await self._read_to_the_end()
                except ConfigError as error:
                    self.failure = error
                await self._do(follower.finish())
                watching = dict(self.scope.usage.watching)
                await self._do(follower.forget_all())
                nursery.cancel_scope.cancel()
            ended_at = max(follower.now, self._started_at) if self._file.packets else self._now()
            self._tell_of_lost_packets(ended_at)
            self._conclude(watching, lambda: ended_at)
        finally:
            self._close()

    def stop(self) -> None:
        self._stop_reading_at = min(self._stop_reading_at, monotonic() + _LAST_WORDS)

    def last_notes(self) -> list[str]:
        """Once it has run: the notes whose final counts have not been said, and how the input ended."""
        notes = [note for topic, note in self._shortfalls().items() if note != self._said.get(topic)]
        if self._file.dropped:
            notes.append(f"The capturing program says that it dropped {counted(self._file.dropped, 'packet')}.")
        if self._inlet.has_ended and self._file.is_in_a_record:
            notes.append("The capture stops in the middle of a record.")
        if not self._follower.connections and not self.failure:
            ports = " on port " + ", ".join(map(str, self._ports)) if self._ports else ""
            notes.append(f"The capture has no TCP connection{ports}, so it says nothing about any server's health.")
        return notes + ([self._inlet.remark] if self._inlet.remark else [])

    async def _watch_loop(self) -> None:
        TurnTimer(self._tally).follow_trio()
        timer = LagTimer(self._tally)
        while True:
            await trio.sleep(timer.run())

    async def _read_to_the_end(self) -> None:
        inlet = self._inlet
        packets, self._first_packets = self._first_packets, []
        await self._follow(packets, self._started_at)
        while not inlet.has_ended and not self._file.damage and monotonic() < self._stop_reading_at:
            if chunk := inlet.read():
                await self._follow(self._packets_in(chunk), self._now())
                await trio.sleep(_GATHER if len(chunk) < _SMALL_READ else 0)
            elif not inlet.has_ended:
                await self._run_timers()
                await inlet.wait(_LOOK_INTERVAL)
        if self._file.damage:
            raise self._damage()
        if inlet.has_ended:
            self._preamble.end()

    def _packets_in(self, chunk: bytes) -> list[Packet]:
        if self._inlet.has_ended:
            self._preamble.end()
        return self._file.take(self._preamble.strip(chunk))

    def _damage(self) -> ConfigError:
        return ConfigError(
            f"{self._inlet.name} is damaged after {counted(self._file.packets, 'packet')}: {self._file.damage}. A "
            "terminal (the -t of ssh or kubectl) does that, and so does text that is mixed into the capture"
        )

    async def _follow(self, packets: list[Packet], now: float) -> None:
        if not packets:
            return
        follower = self._follower
        if not follower.clock.now:
            follower.clock.offset = packets[0].at - now
        elif (overrun := self._lull.overrun(packets[0].at - follower.clock.offset, monotonic())) >= 1:
            self._say(
                "late",
                f"Packets came late, up to {self.scope.timestamp(follower.now)[11:19]}. The timers had run for "
                f"{format_duration(round(overrun))} without them, so a finding of silence in that time may be wrong.",
                again=True,
            )
        await self._do(follower.feed(packets))
        self._lull.heard(follower.clock.now, follower.last_had_data, monotonic())

    async def _run_timers(self) -> None:
        follower, lull = self._follower, self._lull
        if follower.clock.keeps_a_packet:
            await self._do(follower.flush())
            lull.heard(follower.clock.now, follower.last_had_data, monotonic())
        elif not self._inlet.is_live:
            self._say("unwritten", _NOT_WRITTEN)
        elif self._file.is_in_a_record:
            if lull.seconds(monotonic()) > _HALF_WRITTEN_FOR:
                self._say("half written", _HALF_WRITTEN)
        else:
            self._notes.pop("unwritten", None)
            await self._do(follower.tick(lull.timers(monotonic())))

    async def _do(self, pauses: Iterator[None]) -> None:
        """No traffic waits for a sniff, so all that the packets caused is handled before the next are read."""
        try:
            for _ in pauses:
                while (due := self._backlog.take_turn()) < math.inf:
                    await trio.sleep(max(0.0, due - monotonic()))
                if monotonic() > self._turn_ends:
                    await trio.lowlevel.checkpoint()
                    self._turn_ends = monotonic() + _TURN
        except Exception as error:
            self.scope.internal_error("capture", error, self._now())

    def _now(self) -> float:
        return max(self._lull.now(monotonic()), self._follower.now)

    def _publish(self, event: events.Event, at: float) -> None:
        if vetted := self._vetting.vetted(event) if isinstance(event, events.Finding) else event:
            super()._publish(vetted, at)

    async def _keep_house(self) -> None:
        self._tell_of_lost_packets(self._follower.now or self._now())
        # A note can turn out not to hold, as when a connection that was joined late proves to be TLS.
        self._notes = {topic: note for topic, note in self._notes.items() if not isinstance(topic, Blindness)}
        for topic, note in self._shortfalls().items():
            self._say(topic, note)
        await super()._keep_house()

    async def _tidy(self) -> None:
        self._follower.tidy()

    def _shortfalls(self) -> dict[object, str]:
        notes = self._follower.notes()
        if self._preamble.skipped:
            notes["text"] = f"Skipped {format_size(self._preamble.skipped)} of text in front of the capture."
        return notes

    def _tell_of_lost_packets(self, now: float) -> None:
        for why, count in ((_DROPPED, self._file.dropped), (_UNREADABLE, self._follower.shortfalls.unreadable)):
            if count > self._told_lost[why]:
                self.scope.emit(events.PacketsLost(reason=why, packets=count - self._told_lost[why]), now)
                self._told_lost[why] = count

    def _say(self, topic: object, note: str, again: bool = False) -> None:
        """On standard error, the first time. The page has the latest note of each topic."""
        if again or topic not in self._said:
            self._said[topic] = note
            sys.stderr.write(f"h2scope: {note}\n")
        self._notes[topic] = note

    def _status(self) -> CaptureStatus:
        return CaptureStatus(
            name=self._inlet.name,
            packets=self._file.packets,
            dropped_packets=self._file.dropped,
            gaps=self._tally.gaps.total(),
            silence_s=round(self._lull.seconds(monotonic()), 3),
            notes=list(self._notes.values()),
        )
