"""Tells a client that refuses a certificate without a word from one that dials more often than it needs to."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from h2scope.diagnosis.cause import Resolved, Verdict
from h2scope.diagnosis.occurrences import Occurred, extended
from h2scope.diagnosis.openings.passthrough import got_through, left_without_a_word
from h2scope.state.observations import SeenLink
from h2scope.state.recent import Recent

# Handshakes that begin this close together met the same certificate, with the same trust.
_TOGETHER = 5.0
# A connection that works shows in the next round at the latest.
_HELD_FOR = 2.0


@dataclass
class _Dialler:
    """One kind of client at one address, on one listener."""

    worked_at: float = -_TOGETHER
    held: Verdict | None = None
    held_since: float = 0.0
    # Since its latest handshake that worked: what was said, and when the first that it gave up began.
    told: list[Verdict] = field(default_factory=list)
    failed_at: float | None = None


class SpareDials:
    def __init__(self, size: int) -> None:
        self._diallers: Recent[_Dialler] = Recent(size)

    def weigh(self, link: SeenLink, verdict: Verdict, now: float) -> list[Verdict]:
        """What to say of a failed opening for now."""
        if verdict.key != "client" or link.rule or not left_without_a_word(link):
            return [verdict]
        dialler = self._dialler(link)
        if abs(link.opened_at - dialler.worked_at) < _TOGETHER:
            return []
        dialler.failed_at = dialler.failed_at or link.opened_at
        if verdict.confidence != "possible" or verdict.severity == "info" or dialler.told:
            dialler.told = [verdict]
            return [verdict]
        occurred = verdict.occurred or [Occurred(now, link.id)]
        if (held := dialler.held) is None:
            dialler.held, dialler.held_since = replace(verdict, occurred=occurred), now
        else:
            dialler.held = replace(
                verdict, count=held.count + verdict.count, occurred=extended(held.occurred, occurred)
            )
        return []

    def note(self, link: SeenLink) -> Iterator[Resolved]:
        if not got_through(link) or link.opened_at <= (dialler := self._dialler(link)).worked_at:
            return
        dialler.worked_at = link.opened_at
        if dialler.failed_at is None or link.opened_at < dialler.failed_at - _TOGETHER:
            return
        if link.opened_at < dialler.failed_at + _TOGETHER:
            why = "the same client finished another handshake at that time, so it had only given up a spare connection"
            yield from (Resolved(one.kind, one.listener, one.key, why) for one in dialler.told)
        dialler.held, dialler.told, dialler.failed_at = None, [], None

    def release(self, now: float, is_last: bool) -> Iterator[Verdict]:
        for dialler in self._diallers.values():
            if (held := dialler.held) and (is_last or now - dialler.held_since >= _HELD_FOR):
                dialler.held, dialler.told = None, [held]
                yield held

    def _dialler(self, link: SeenLink) -> _Dialler:
        tls = link.client.tls
        hello = tls and (tls.server_name, *tls.alpn_offered, *tls.turns[:1])
        key = (link.listener.name, link.client.address.rpartition(":")[0], hello)
        return self._diallers.set(key, self._diallers.get(key) or _Dialler())
