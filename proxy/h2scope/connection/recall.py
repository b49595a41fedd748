"""What one connection remembers of its calls beyond their streams: those that have ended, and the latest requests."""

from collections import deque
from typing import Any, Final

from h2scope.state.link import Link
from h2scope.state.stream import Half, Stream
from h2scope.wire.headers import Head

# The memory of an ordinary stream. The limits on streams allow for it, and whatever is more counts as a buffer.
STREAM_BYTES: Final = 1024
_RECENT_STREAMS: Final = 256
# A request that is refused for its headers is refused at once, so only those of the latest streams are kept.
_KEPT_IDS: Final = 16
_LARGEST_KEPT_HEAD: Final = 8192


class Recall:
    def __init__(self, link: Link) -> None:
        # Ended calls, for the frames that follow an ending: those with a half still open, and the latest.
        self.lingering: dict[int, Stream] = {}
        # Every call is added and few are ever looked for, so it has no index.
        self._recent: deque[Stream] = deque(maxlen=_RECENT_STREAMS)
        self._remember: Any = self._recent.append
        self._added_since_tidy = 0
        self._link = link
        self._heads: list[Head | None] = [None] * _KEPT_IDS
        self._heads_bytes = 0

    def find(self, stream_id: int) -> Stream | None:
        if stream_id in self.lingering:
            return self.lingering[stream_id]
        for stream in reversed(self._recent):
            if stream.id == stream_id:
                return stream
        return None

    def add(self, stream: Stream, may_linger: bool) -> None:
        if may_linger and not (stream.request.ended and stream.response.ended):
            self.lingering[stream.id] = stream
            return
        self.slim(stream)
        self._remember(stream)
        self._added_since_tidy += 1

    def add_crowd(self, streams: list[Stream]) -> None:
        self._recent.extend(streams[-_RECENT_STREAMS:])
        self._added_since_tidy += len(streams)

    def stop_lingering(self, stream_id: int) -> None:
        if stream_id in self.lingering:
            self.add(self.lingering.pop(stream_id), False)

    def slim(self, stream: Stream) -> None:
        """Let go of all that an ended call took beyond its usual size."""
        if stream.kept:
            self._link.keep(stream, -stream.kept)
            stream.header_names = []
            stream.path = stream.method
        self._drop_partial(stream.request)
        self._drop_partial(stream.response)

    def keep_head(self, stream_id: int, head: Head) -> None:
        before = self._heads[stream_id % _KEPT_IDS]
        is_kept = head.size <= _LARGEST_KEPT_HEAD
        self._heads_bytes += (head.size if is_kept else 0) - (0 if before is None else before.size)
        self._heads[stream_id % _KEPT_IDS] = head if is_kept else None

    def head_of(self, stream_id: int) -> Head | None:
        return self._heads[stream_id % _KEPT_IDS] if self._link.last_stream_id - stream_id < _KEPT_IDS else None

    def held_bytes(self) -> int:
        return self._heads_bytes + (len(self.lingering) + len(self._recent)) * STREAM_BYTES

    def tidy(self, now: float) -> None:
        while len(self._recent) > self._added_since_tidy:
            self._recent.popleft()
        self._added_since_tidy = 0
        if now - self._link.last_call_at > 1.0:
            self._forget_heads()

    def forget(self) -> None:
        """All but the calls on which a side may still send."""
        self._recent.clear()
        self._forget_heads()

    def _drop_partial(self, half: Half) -> None:
        if half.partial is not None:
            self._link.kept -= len(half.partial)
            half.partial = None

    def _forget_heads(self) -> None:
        self._heads = [None] * _KEPT_IDS
        self._heads_bytes = 0
