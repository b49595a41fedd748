"""The entries of the inputs, kept on disk to be gone through again. A pipe can be read only once, and a log grows."""

import gzip
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice

import msgspec

from h2scope.config.errors import ConfigError
from h2scope.events import AnyEvent
from h2scope.explain.logs import Entry

_BATCH_BYTES = 1 << 18
_encoder = msgspec.json.Encoder()
_decoder = msgspec.json.Decoder(tuple[AnyEvent, float, bytes])


class Spool:
    """Add all, then `take` them in the same order."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(4 << 20)  # noqa: SIM115 (closed by `close`)
        self._packed = gzip.GzipFile(fileobj=self._file, mode="wb", compresslevel=1)
        self._batch = bytearray()

    def close(self) -> None:
        with _needing_room():
            self._packed.close()
            self._file.close()

    def add(self, entry: Entry) -> None:
        _encoder.encode_into((entry.event, entry.at, entry.container), self._batch, -1)
        self._batch += b"\n"
        if len(self._batch) >= _BATCH_BYTES:
            self._flush()

    def rewind(self) -> None:
        self._flush()
        with _needing_room():
            self._packed.close()
            self._file.seek(0)
        self._packed = gzip.GzipFile(fileobj=self._file, mode="rb")

    def take(self, count: int) -> Iterator[Entry]:
        return (Entry(*_decoder.decode(line)) for line in islice(self._packed, count))

    def _flush(self) -> None:
        with _needing_room():
            self._packed.write(self._batch)
        self._batch.clear()


@contextmanager
def _needing_room() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"no room for a temporary file ({error.strerror}); point TMPDIR elsewhere") from None
