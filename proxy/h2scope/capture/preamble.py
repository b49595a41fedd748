"""Finds where a capture begins in a stream, which ssh and kubectl can put their own words in front of."""

import re

from h2scope.config.errors import ConfigError

# pcap's magic numbers, each with its major version, and the start of a pcapng section.
_HEADER = re.compile(
    rb"(\xd4\xc3|\x4d\x3c|\x34\xcd)\xb2\xa1\x02\0|\xa1\xb2(\xc3\xd4|\x3c\x4d|\xcd\x34)\0\x02"
    rb"|\n\r\r\n....(\x4d\x3c\x2b\x1a|\x1a\x2b\x3c\x4d)",
    re.DOTALL,
)
_LONGEST_HEADER = 16
_LONGEST_TEXT = 16_384
_BINARY = re.compile(rb"[\0-\x06\x0e-\x19]")
_THROUGH_A_TERMINAL = (
    "came through a terminal, which changes a capture's bytes; leave out the -t of ssh, kubectl or docker"
)
_MISTAKES = {
    re.compile(rb"\r\n\r\r\r\n"): _THROUGH_A_TERMINAL,
    re.compile(rb'\A\{"event"'): "is an h2scope log, not a capture; read it with `h2scope explain`",
    re.compile(rb"\A\x1f\x8b"): "is packed by gzip; read it with `h2scope explain`, or pipe it through zcat",
    re.compile(rb"\A\xff\xfe"): "was turned into UTF-16 text, as a pipe of Windows PowerShell does",
    re.compile(rb"(?m)^\d\d:\d\d:\d\d\.\d+ .{0,200} > "): "is tcpdump's text, not a capture; give tcpdump -U -w -",
}
_NO_CAPTURE = "is not a pcap or pcapng capture; make one with tcpdump -U -w -"


class Preamble:
    """No error quotes the input, which could be a file of secrets that was given by mistake."""

    def __init__(self, name: str) -> None:
        self.is_over = False
        # The bytes of text that came before the capture.
        self.skipped = 0
        self._name = name
        self._start = b""

    def strip(self, chunk: bytes) -> bytes:
        """What belongs to the capture."""
        if self.is_over:
            return chunk
        start = self._start = self._start + chunk
        header = _HEADER.search(start, 0, _LONGEST_TEXT + _LONGEST_HEADER)
        text = start[: header.start() if header else _LONGEST_TEXT + _LONGEST_HEADER]
        for sign, mistake in _MISTAKES.items():
            if sign.search(text):
                raise ConfigError(f"{self._name} {mistake}")
        if header is None:
            if len(text) > _LONGEST_TEXT or _BINARY.search(text[:-_LONGEST_HEADER]):
                raise ConfigError(f"{self._name} {_NO_CAPTURE}")
            return b""
        if _BINARY.search(text):
            raise ConfigError(f"{self._name} {_NO_CAPTURE}")
        if text.endswith(b"\r\n"):
            raise ConfigError(f"{self._name} {_THROUGH_A_TERMINAL}")
        self.is_over, self.skipped, self._start = True, len(text), b""
        return start[len(text) :]

    def end(self) -> None:
        if self._start:
            raise ConfigError(f"{self._name} {_NO_CAPTURE}")
        if not self.is_over:
            raise ConfigError(f"{self._name} ended before a capture began; see why the capturing program stopped")
