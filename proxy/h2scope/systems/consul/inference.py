"""Whether messages are those of Consul's Subscribe. Its other methods have no shape that is theirs alone."""

from h2scope.connection.dialect import Glimpses
from h2scope.wire.message import Message
from h2scope.wire.shapes import Field, Shape


def _texts(*numbers: int) -> dict[str, Field]:
    return {f"text{number}": Field(number, "bytes") for number in numbers}


_DATACENTER, _BATCH, _SERVICE_HEALTH = 5, 4, 10
_REQUEST = Shape(
    topic=Field(1, "uint"), index=Field(4, "uint"), wildcard=Field(9, "bool"), **_texts(2, 3, _DATACENTER, 6, 7, 8, 10)
)
_INSTANCE = Shape(checks=Field(3, "bytes", repeated=True), **_texts(1, 2))
_HEALTH = Shape(op=Field(1, ("Register", "Deregister")), instance=Field(2, _INSTANCE))
_EVENT = Shape(
    index=Field(1, "uint"), end_of_snapshot=Field(2, "bool"), new_snapshot=Field(3, "bool"),
    health=Field(_SERVICE_HEALTH, _HEALTH), **_texts(11, 12),
)  # fmt: skip
_EVENT.fields["batch"] = Field(_BATCH, Shape(events=Field(1, _EVENT, repeated=True)))
_LAST_TOPIC = 64


def is_subscription(glimpses: Glimpses) -> bool:
    """An event about a service's health proves it. Any other event does together with its request."""
    request, response = glimpses.request, glimpses.response
    if response is None or not _EVENT.accounts_for(*response):
        return False
    event = Message(response.message)
    first = next(iter(event.message(_BATCH).messages(1)), event)
    instance = first.message(_SERVICE_HEALTH).message(2)
    # A node has a name, and a service an id.
    if event.has(1) and instance.message(1).content(2) and instance.message(2).content(2):
        return True
    if request is None or not _REQUEST.accounts_for(*request):
        return False
    asked = Message(request.message)
    has_payload = any(map(event.has, (2, 3, _BATCH, _SERVICE_HEALTH, 11, 12)))
    return has_payload and 0 < asked.unsigned(1) < _LAST_TOPIC and asked.has(_DATACENTER)
