"""gRPC's reflection and health services for a `Service`, with messages built by field number."""

import grpc

from tests.support.grpc_service import Service
from tests.support.protobuf import Message, encode


def with_reflection(service: Service, methods: dict[str, list[str]], version: str = "v1alpha") -> Service:
    """`with_reflection(Service(), {"shop.Cart": ["Add"]})`, before it is started. It only claims to have them."""

    def answer(request: Message) -> bytes:
        if 7 in request.fields:
            return encode({6: {1: [{1: name} for name in methods]}})
        symbol = request.data(4).decode()
        if not methods.get(symbol):
            return encode({7: {1: 5, 2: "not found"}})
        package, _, name = symbol.rpartition(".")
        definitions = [{1: "Other", 2: [{1: "Decoy"}]}, {1: name, 2: [{1: method} for method in methods[symbol]]}]
        return encode({4: {1: [{1: "file.proto", 2: package, 6: definitions}]}})

    handler = grpc.stream_stream_rpc_method_handler(lambda requests, _: (answer(Message(one)) for one in requests))
    return _add(service, f"grpc.reflection.{version}.ServerReflection", {"ServerReflectionInfo": handler})


def with_health(service: Service, check) -> Service:
    """`check(context)` gives the status: 1 for SERVING, 2 for NOT_SERVING."""
    handler = grpc.unary_unary_rpc_method_handler(lambda _, context: encode({1: check(context)}))
    return _add(service, "grpc.health.v1.Health", {"Check": handler})


def _add(service: Service, name: str, handlers: dict) -> Service:
    service.server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, handlers)])
    return service
