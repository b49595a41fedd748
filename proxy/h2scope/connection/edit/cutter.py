"""Finds where gRPC messages begin and end in a run of DATA payloads."""

from h2scope.state.stream import Half
from h2scope.wire import frames, grpc


class MessageCutter:
    """It starts wherever the core had got to, which can be the middle of a message or of its prefix."""

    def __init__(self, half: Half) -> None:
        self._left = half.message_left
        self._prefix = b"" if half.message_left else bytes(half.partial or b"")

    def cut(self, payload: bytes) -> list[tuple[bytes, bool, bool]]:
        """Runs of bytes of one message each, and whether the run begins that message and ends it."""
        runs = []
        at = 0
        while at < len(payload):
            start, first = at, self._between()
            if not self._left:
                taken = payload[at : at + grpc.PREFIX_SIZE - len(self._prefix)]
                self._prefix += taken
                at += len(taken)
                if len(self._prefix) == grpc.PREFIX_SIZE:
                    self._left, self._prefix = frames.read_u32(self._prefix, 1), b""
            passed = min(self._left, len(payload) - at)
            self._left -= passed
            at += passed
            runs.append((payload[start:at], first, self._between()))
        return runs or [(b"", False, False)]

    def to_boundary(self) -> int:
        """How many bytes complete the message under way, or its prefix. Between messages, none."""
        return self._left or (grpc.PREFIX_SIZE - len(self._prefix) if self._prefix else 0)

    def _between(self) -> bool:
        return not self._left and not self._prefix
