"""Stand-ins for keys and writes: they can be compared, and say nothing of the content."""

import os
from typing import Final, NamedTuple

# Python's hash of bytes is SipHash. Its own key can be fixed from outside, so ours goes in front.
_SECRET: Final = os.urandom(16)
_PREFIX_SECRET: Final = os.urandom(16)
_EVERY_KEY: Final = b"\0"
_MOST_FOLDERS: Final = 8
_MOST_LENGTHS: Final = 64


def digest_of(content: bytes) -> int:
    return hash(_SECRET + content)


def prefix_digest(prefix: bytes) -> int:
    return hash(_PREFIX_SECRET + prefix)


class KeyRange(NamedTuple):
    digest: int
    # `key`, `prefix`, or any other `range`; of the last, no digest can tell whether a key is in it.
    form: str
    # Of the key or the prefix.
    length: int
    # The digests of its prefixes that end in a slash.
    folders: tuple[int, ...]


def range_of(key: bytes, end: bytes) -> KeyRange:
    if key == _EVERY_KEY and end == _EVERY_KEY:
        return KeyRange(prefix_digest(b""), "prefix", 0, ())
    folders: list[int] = []
    slash = key.find(b"/")
    while slash >= 0 and len(folders) < _MOST_FOLDERS:
        folders.append(prefix_digest(key[: slash + 1]))
        slash = key.find(b"/", slash + 1)
    if not end:
        return KeyRange(digest_of(key), "key", len(key), tuple(folders))
    if len(end) == len(key) and key[:-1] == end[:-1] and key[-1] + 1 == end[-1]:
        return KeyRange(prefix_digest(key), "prefix", len(key), tuple(folders))
    return KeyRange(digest_of(b"%d %b%b" % (len(key), key, end)), "range", len(key), tuple(folders))


class Marker:
    """Marks a key with the digest of every watched range that could hold it."""

    def __init__(self) -> None:
        self.has_watches = False
        self._lengths: list[int] = []

    def add(self, watched: KeyRange) -> bool:
        """Whether the marks of a key will show if it is in this range."""
        self.has_watches = True
        if watched.form != "prefix":
            return watched.form == "key"
        if watched.length not in self._lengths and len(self._lengths) < _MOST_LENGTHS:
            self._lengths.append(watched.length)
        return watched.length in self._lengths

    def marks(self, key: bytes) -> list[int]:
        marks = [prefix_digest(key[:length]) for length in self._lengths if length <= len(key)]
        marks.append(digest_of(key))
        return marks
