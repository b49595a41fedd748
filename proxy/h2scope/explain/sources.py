"""A file or standard input as a stream of chunks, unzipped if it is gzip."""

import sys
import zlib
from collections.abc import Callable, Generator, Iterator
from itertools import chain

from h2scope.config.errors import ConfigError
from h2scope.wire.text import printable

STDIN = "-"
CHUNK_SIZE = 256 * 1024
_HEAD_SIZE = 16
_GZIP = b"\x1f\x8b"
_UNPACKERS = {
    b"\x28\xb5\x2f\xfd": "zstd -dc",
    b"\xfd7zXZ\x00": "xz -dc",
    b"BZh9": "bzip2 -dc",
    b"\x04\x22\x4d\x18": "lz4 -dc",
    b"PK\x03\x04": "unzip -p",
}


class Source:
    """Read once. `head` is its first bytes; `damage` says why the chunks ended early, once they have."""

    def __init__(self, path: str, on_read: Callable[[int], None] = lambda size: None) -> None:
        self.name = "standard input" if path == STDIN else printable(path)
        self.damage: str | None = None
        self._file = self._read(path, on_read)
        self.head, self.chunks = _peek(self._file)
        if self.head.startswith(_GZIP):
            self.head, self.chunks = _peek(self._unzip(self.chunks))
        for magic, unpacker in _UNPACKERS.items():
            if self.head.startswith(magic):
                self.close()
                raise ConfigError(f"{self.name} is packed, and not by gzip; try: {unpacker} FILE | h2scope explain -")

    def stop_when(self, is_short_of_memory: Callable[[], bool]) -> None:
        def until_then(chunks: Iterator[bytes]) -> Iterator[bytes]:
            for chunk in chunks:
                if is_short_of_memory():
                    self.damage = "what it holds would take too much memory; give explain the rest apart"
                    return
                yield chunk

        self.chunks = until_then(self.chunks)

    def close(self) -> None:
        self._file.close()

    def _read(self, path: str, on_read: Callable[[int], None]) -> Generator[bytes, None, None]:
        try:
            if path == STDIN and sys.stdin is None:
                raise ConfigError("standard input is closed")
            with open(sys.stdin.fileno() if path == STDIN else path, "rb", 0, closefd=path != STDIN) as file:
                while chunk := file.read(CHUNK_SIZE):
                    on_read(len(chunk))
                    yield chunk
        except OSError as error:
            raise ConfigError(f"cannot read {self.name}: {error.strerror or error}") from None

    def _unzip(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        """Unlike `gzip.open`, this gives all that precedes a cut."""
        inflater = zlib.decompressobj(16 + zlib.MAX_WBITS)
        for chunk in chunks:
            data = b""
            while chunk or len(data) == CHUNK_SIZE:
                if inflater.eof:
                    chunk = chunk.lstrip(b"\0")
                    if not chunk:
                        break
                    inflater = zlib.decompressobj(16 + zlib.MAX_WBITS)
                try:
                    data = inflater.decompress(chunk, CHUNK_SIZE)
                except zlib.error:
                    self.damage = "its gzip data is damaged"
                    return
                yield data
                chunk = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
        if not inflater.eof:
            self.damage = "its gzip data is cut short"


def _peek(chunks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    start = b""
    for chunk in chunks:
        start += chunk
        if len(start) >= _HEAD_SIZE:
            break
    return start[:_HEAD_SIZE], chain((start,), chunks)
