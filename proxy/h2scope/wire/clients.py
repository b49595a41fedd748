"""What a gRPC library tells its application when a call ends without a status. `products` has one for each."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from h2scope.wire import codes


@dataclass(frozen=True)
class Library:
    """The defaults are those of gRPC's specification."""

    # A part of its user agent.
    marker: str = ""
    # What it says of a reset, from the code's `name` or `number`; and what it says of some codes instead.
    reset_text: str = ""
    reset_texts: Mapping[int, str] = field(default_factory=dict)
    reset_statuses: Mapping[int, int] = field(default_factory=dict)
    unknown_reset_status: int = codes.INTERNAL
    no_trailers_status: int = codes.INTERNAL
    retries_refused: bool = True
    # The calls that it fails at once on a GOAWAY with an error code.
    error_goaway_fails: Literal["none", "refused", "all"] = "none"

    def status_after_reset(self, code: int) -> int:
        usual = codes.status_of_reset(code) if code < len(codes.ERROR_NAMES) else self.unknown_reset_status
        return self.reset_statuses.get(code, usual)

    def report_of_reset(self, code: int) -> str:
        status = codes.status_name(self.status_after_reset(code))
        if not self.reset_text:
            return f"{status}, if it follows the gRPC specification"
        text = self.reset_texts.get(code, self.reset_text).format(name=codes.error_name(code), number=code)
        retried = code == codes.REFUSED_STREAM and self.retries_refused
        return f"{status}: {text}" + (" (unless its one transparent retry succeeds)" if retried else "")

    def report_of_goaway(self, code: int, accepted: int, refused: int) -> str | None:
        fails = "none" if code == codes.NO_ERROR else self.error_goaway_fails
        if fails == "all" and (accepted or refused):
            return f"open calls fail at once with {self.report_of_reset(code)}"
        reports = ["refused calls are retried once, then UNAVAILABLE"] if refused else []
        if refused and fails == "refused":
            reports = [f"refused calls fail with {codes.status_name(self.status_after_reset(code))}"]
        if accepted:
            reports.append("accepted calls go on, and fail only if the connection closes first")
        return "; ".join(reports) or None
