"""gRPC's server reflection: which services a port has, and their methods."""

from collections.abc import Iterator
from itertools import islice

from h2scope.diagnosis.facts import Asker, ProbeCall
from h2scope.wire.message import Message
from h2scope.wire.protobuf import BYTES, Fields, bytes_field
from h2scope.wire.text import wire_text

_METHODS = [f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo" for version in ("v1", "v1alpha")]
# The fields of a request, and of an answer.
_FILE_WITH_SYMBOL, _LIST_SERVICES = 4, 7
_FILES, _SERVICES = 4, 6
_MOST_SERVICES = 200
_MOST_DESCRIBED = 32
_MOST_METHODS = 2000
# The running proxy reads these between two relayed calls, so the walk must be short whatever was sent.
_MOST_FILES = 4
_MOST_FIELDS = 1000


async def reflect(ask: Asker, like: ProbeCall) -> None:
    """The calls carry the same login as `like`."""
    facts = ask.facts
    listing = bytes_field(_LIST_SERVICES, b"*")
    calls = [like._replace(method=method, message=listing) for method in _METHODS]
    for call, answer in zip(calls, await ask.call(*calls, wait=facts.patience), strict=True):
        if answer.ok and (said := Message(answer.body)).has(_SERVICES):
            names = [service.text(1) for service in said.message(_SERVICES).messages(1)]
            facts.services = sorted(set(filter(None, names)))[:_MOST_SERVICES]
            await _list_methods(ask, call, facts.services)
            return


async def _list_methods(ask: Asker, like: ProbeCall, services: list[str]) -> None:
    """Each service gets all of its methods or none, so that a missing one means something."""
    described = sorted(services, key=lambda name: name.startswith("grpc."))[:_MOST_DESCRIBED]
    calls = (like._replace(message=bytes_field(_FILE_WITH_SYMBOL, name.encode())) for name in described)
    for service, answer in zip(described, await ask.call(*calls, wait=ask.facts.patience), strict=True):
        methods = methods_in(answer.body, service)
        if len(ask.facts.methods) + len(methods) <= _MOST_METHODS:
            ask.facts.methods += methods


def methods_in(answer: bytes, service: str) -> list[str]:
    """The file that defines a service comes first, before the files that it imports."""
    package, _, name = service.rpartition(".")
    for file in islice(_parts(next(_parts(answer, _FILES), b""), 1), _MOST_FILES):
        if _text(file, 2) != package:
            continue
        for definition in islice(_parts(file, 6), _MOST_SERVICES):
            if _text(definition, 1) == name and (whole := Message(definition)).intact:
                return [f"/{service}/{method.text(1)}" for method in whole.messages(2)]
    return []


def _parts(message: bytes, number: int) -> Iterator[bytes]:
    """Those that arrived in full."""
    fields = Fields(message)
    for _ in range(_MOST_FIELDS):
        if not fields.next():
            return
        if fields.number == number and fields.kind == BYTES and fields.intact:
            yield fields.content()


def _text(message: bytes, number: int) -> str:
    return wire_text(next(_parts(message, number), b""))
