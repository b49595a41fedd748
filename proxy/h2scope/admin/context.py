"""What the admin port may see and do."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from h2scope.connection.dialect import Dialect
from h2scope.diagnosis.engine import Diagnosis
from h2scope.outputs.history import History
from h2scope.outputs.metrics import CaptureStatus
from h2scope.rules.book import RuleBook
from h2scope.state.scope import Scope


@dataclass
class AdminContext:
    scope: Scope
    dialects: Sequence[Dialect]
    rules: RuleBook
    diagnosis: Diagnosis
    history: History
    render_metrics: Callable[[], Awaitable[bytes]]
    clock: Callable[[], float]
    token: str | None = field(repr=False)
    # The port is bound only to loopback or to a Unix socket.
    loopback: bool
    # Called after the rules have changed, before the answer is sent.
    changed: Callable[[], None]
    # Set if there is no proxy, and a capture is followed.
    capture: Callable[[], CaptureStatus] | None = None
    # By `clock`. The default is when the port begins to serve.
    started: float | None = None
