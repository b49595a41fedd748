"""The findings that a capture can support."""

from msgspec.structs import replace

from h2scope.builtin import CATALOGUE
from h2scope.capture.blindness import NOTES, Blindness
from h2scope.capture.follower import Follower
from h2scope.capture.shortfalls import HELD_BACK
from h2scope.diagnosis.cause import rival
from h2scope.diagnosis.detector import Patience
from h2scope.diagnosis.engine import Diagnosis
from h2scope.diagnosis.health import FROZEN, HUNG
from h2scope.diagnosis.reaching import NOT_INSPECTED
from h2scope.events import Finding
from h2scope.state.scope import Scope

_ANSWER_LOST = rival("packets-lost", "the capture lost the answer, as it has other packets", "read the client's log")
_COMPLETE = ("every packet", "every method")
_NEEDS = {cause.kind.name: cause.kind.needs for cause in CATALOGUE.rows.causes}


class CaptureDiagnosis(Diagnosis):
    """It never probes. Each finding that it puts in the scope must pass `vetted` before it is shown."""

    def __init__(self, scope: Scope, follower: Follower, patience: Patience | None = None) -> None:
        super().__init__(scope, CATALOGUE.rows, False, patience)
        self._scope = scope
        self._follower = follower
        self._most = 2 * scope.limits.findings
        # The ids of the findings that need every packet, and were raised while none was missing.
        self._founded: set[str] = set()

    def findings(self) -> list[Finding]:
        return [self._reworded(finding) for finding in super().findings() if self._stands(finding)]

    def vetted(self, finding: Finding) -> Finding | None:
        needs = _NEEDS[finding.kind]
        if needs in _COMPLETE and finding.state == "open":
            if self._follower.may_miss(finding.listener, needs == "every method"):
                if finding.severity != "info" and finding.id not in self._founded:
                    self._follower.shortfalls.troubles[HELD_BACK.format(finding.kind)] = 1
                return None
            if len(self._founded) > self._most:
                self._founded &= {kept.id for kept in super().findings()}
            self._founded.add(finding.id)
        return self._reworded(finding) if self._stands(finding) else None

    def _stands(self, finding: Finding) -> bool:
        needs = _NEEDS[finding.kind]
        return finding.id in self._founded if needs in _COMPLETE else needs != "a proxy"

    def _reworded(self, finding: Finding) -> Finding:
        if finding.kind in (FROZEN.name, HUNG.name) and self._scope.lost_packets_at:
            return replace(finding, candidates=[*finding.candidates, _ANSWER_LOST])
        return _for_a_capture(finding) if finding.kind == NOT_INSPECTED.name else finding


def _for_a_capture(unread: Finding) -> Finding:
    for why, text in NOTES.items():
        if any(why.value in line for line in unread.evidence):
            return replace(unread, summary=f"A connection's calls are hidden, since {why.value}.", advice=f"It {text}")
    return replace(unread, advice=f"It {NOTES[Blindness.TLS]}") if unread.summary.startswith("TLS") else unread
