"""Why a connection could not be set up. These are apart since exceptions cannot be compiled."""

from h2scope.events import CloseKind, Sender


class SetupFailed(Exception):
    def __init__(self, by: Sender, how: CloseKind, why: str | None = None) -> None:
        self.by = by
        self.how = how
        self.why = why


class LoopError(OSError):
    """Every address of the upstream leads back to the listener that dials it."""
