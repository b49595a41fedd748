"""A logged failure, in the terms of the rule that makes it happen again."""

from __future__ import annotations

import glob
import math
from dataclasses import dataclass
from typing import Any

from h2scope.rules.faults.base import TIMED_MOMENTS
from h2scope.state.units import format_duration
from h2scope.wire.paths import HIDDEN


@dataclass(frozen=True)
class Rerun:
    what: str
    fault: str
    arguments: dict[str, Any]
    method: str | None = None
    moment: str = "request"
    # The timed moment's duration; or, at `request`, how long to hold the call first.
    seconds: float = 0.0
    grpc: bool = True
    listener: str | None = None

    def same_failure(self, other: Rerun) -> bool:
        def shape(rerun: Rerun) -> tuple[object, ...]:
            arguments = {key: key == "close_after" or value for key, value in rerun.arguments.items()}
            return rerun.fault, arguments, rerun.method, rerun.moment

        return shape(self) == shape(other) and math.isclose(self.seconds, other.seconds, rel_tol=0.1, abs_tol=0.1)

    def rule(self, counters: dict[str, Any]) -> dict[str, Any]:
        rule: dict[str, Any] = {}
        if self.method is not None:
            pattern = "/".join(own if own == HIDDEN else glob.escape(own) for own in self.method.split("/"))
            rule["match"] = {"method": pattern} if self.grpc else {"path": pattern + "*"}
        if self.listener is not None:
            rule["match"] = {"listener": [glob.escape(self.listener)], **rule.get("match", {})}
        duration = format_duration(self.seconds)
        timed = self.moment in TIMED_MOMENTS
        rule["at"] = {self.moment: duration} if timed else self.moment
        rule |= counters
        fault = {self.fault: self.arguments}
        rule["do"] = [{"delay": {"duration": duration}}, fault] if self.seconds and not timed else fault
        return rule
