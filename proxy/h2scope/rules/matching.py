"""A rule's `match`, compiled."""

import fnmatch
import ipaddress
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from h2scope.rules.model import Match, RequestMatch, RuleSpec
from h2scope.state.link import Link
from h2scope.wire.headers import Head
from h2scope.wire.shapes import Shape, Shapes


def compile_globs(globs: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(fnmatch.translate(glob) for glob in globs))


@dataclass(frozen=True)
class MessageRule:
    """What a rule reads and writes in one method's messages."""

    kind: Shape
    prefixes: tuple[bytes, ...]
    fields: dict[str, object]
    writes: dict[str, object]

    def matches(self, message: bytes) -> bool:
        if self.prefixes and not any(key.startswith(self.prefixes) for key in self.kind.keys(message)):
            return False
        return all(value in self.kind.values(message, path) for path, value in self.fields.items())


class Matcher:
    def __init__(self, rule: RuleSpec, shapes: Shapes) -> None:
        match = rule.match
        self._match = match
        self._listeners = compile_globs(match.listener or ["*"])
        self._paths = [compile_globs(globs) for globs in (match.method, match.path) if globs]
        self._headers = [(name.lower().encode(), compile_globs([glob])) for name, glob in match.headers.items()]
        self._networks = [
            ipaddress.ip_network(text, strict=False) for text in match.client if "/" in text and text[:5] != "unix:"
        ]
        self.reads_messages = rule.reads_messages
        self.reads_headers = bool(match.headers)
        self.reads_request = match.request is not None
        # By method: what it reads in the message of its moment, and in the call's request.
        self.messages = _readings(match, message_kinds(rule, shapes), rule.writes) if self.reads_messages else {}
        self.requests = _readings(match.request, request_kinds(shapes), {}) if match.request else {}

    def listener(self, name: str) -> bool:
        return self._listeners.match(name) is not None

    def connection(self, link: Link) -> bool:
        if self._match.protocol and link.protocol not in self._match.protocol:
            return False
        return self.listener(link.listener.name) and (not self._match.client or self._client(link.client.address))

    def path(self, path: str) -> bool:
        if (self.reads_messages and path not in self.messages) or (self.reads_request and path not in self.requests):
            return False
        return all(globs.match(path) for globs in self._paths)

    def headers(self, head: Head) -> bool:
        return all(
            any(name == wanted and glob.match(value.decode("utf-8", "replace")) for name, value, _ in head.fields)
            for wanted, glob in self._headers
        )

    def header_names(self, names: list[bytes]) -> bool:
        """Whether the names alone show that the headers match."""
        return self._match.asks_only_for_header_names and all(wanted in names for wanted, _ in self._headers)

    def _client(self, address: str) -> bool:
        host = address.rpartition(":")[0].strip("[]")
        if any(text == address or fnmatch.fnmatchcase(host, text) for text in self._match.client):
            return True
        if any(fnmatch.fnmatchcase(address, text) for text in self._match.client):
            return True
        try:
            return any(ipaddress.ip_address(host) in network for network in self._networks)
        except ValueError:
            return False


def message_kinds(rule: RuleSpec, shapes: Shapes) -> dict[str, Shape]:
    """By method, the message of the rule's moment, where all its faults understand that method."""
    return {
        method: both[rule.at.name == "response_message"]
        for method, both in shapes.items()
        if all(fault.method in (None, method) for fault in rule.do)
    }


def request_kinds(shapes: Shapes) -> dict[str, Shape]:
    return {method: request for method, (request, _) in shapes.items()}


def _readings(
    match: Match | RequestMatch, kinds: Mapping[str, Shape], writes: dict[str, str]
) -> dict[str, MessageRule]:
    readings = {}
    for method, kind in kinds.items():
        if match.key and not kind.has_keys():
            continue
        try:
            fields = {path: kind.parse_value(path, text) for path, text in match.fields.items()}
            values = {path: kind.parse_value(path, text) for path, text in writes.items()}
        except ValueError:
            continue  # a glob can cover methods whose messages lack the field
        readings[method] = MessageRule(kind, tuple(key.encode() for key in match.key), fields, values)
    return readings
