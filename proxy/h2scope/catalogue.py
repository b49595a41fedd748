"""Products and systems, and a catalogue of them. The app hands its parts to the core, to diagnosis and to the probe."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from h2scope.connection.dialect import Dialect
from h2scope.connection.interpreter import Interpreter
from h2scope.diagnosis import general
from h2scope.diagnosis.cause import Cause
from h2scope.diagnosis.facts import Survey
from h2scope.diagnosis.rows import Row, Rows
from h2scope.diagnosis.symptoms import Symptom
from h2scope.events import Finding
from h2scope.state.observations import Makers
from h2scope.state.scope import Scope
from h2scope.wire.clients import Library
from h2scope.wire.first_bytes import PLAIN_PROTOCOLS


@dataclass(frozen=True)
class Product:
    name: str
    # How to know it as an upstream: by a word in its `server` or `via` header, or else by opening SETTINGS that no
    # other program sends. SETTINGS that it only `resembles` make it a suspect. Both are shown them in their order.
    header: str = ""
    settings: Callable[[Mapping[int, int]], bool] | None = None
    resembles: Callable[[Mapping[int, int]], bool] | None = None
    # A suspect is found when a response has just this `grpc-accept-encoding`.
    accepts: str = ""
    # Over TLS it opens with these SETTINGS, which are a proxy's own. Only a header then tells the two apart.
    doubles: Callable[[Mapping[int, int]], bool] | None = None
    # What it tells an application, if it is a gRPC library.
    library: Library | None = None
    # Its own causes, settings, signs and detectors.
    rows: Sequence[Row] = ()
    # By topic, its part of the general advice: where it is found upstream, and where it is the client.
    hints: Mapping[str, str] = field(default_factory=dict)
    client_hints: Mapping[str, str] = field(default_factory=dict)
    # Those on which it listens by default.
    ports: Sequence[int] = ()
    # The lowest is asked and named first.
    rank: int = 50
    # For the manual: texts that it prints and that never pass the proxy, with what each can mean. ` | ` parts several.
    prints: Mapping[str, Symptom | Cause | list[Cause]] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Role:
    """What a method means to its client, for `explore`."""

    # Sending it twice can do harm.
    writes: bool = False
    # The server never ends it of its own accord, and it keeps a lease alive.
    endless: bool = False
    renews: bool = False
    # The fields of the answers that bring news, as a rule matches them.
    news: Mapping[str, object] = field(default_factory=dict)
    # The system's own faults for its answers: a sentence about `{it}`, and a rule's `do`.
    faults: Mapping[str, object] = field(default_factory=dict)
    # The kinds or causes of finding that blame its client, and the kind for a stream that never comes back.
    blames: tuple[str, ...] = ()
    abandoned: str | None = None
    # The kind for news that is lost on resuming; and its rival, that the new stream is not the old one's successor.
    gap: str | None = None
    stranger: str | None = None

    def is_blamed(self, finding: Finding) -> bool:
        return finding.kind in (*self.blames, self.abandoned, self.gap) or finding.cause in self.blames


@dataclass(frozen=True, kw_only=True)
class System(Product):
    """A server whose traffic h2scope understands."""

    dialect: type[Dialect]
    survey: type[Survey] = Survey
    # How its own errors begin, which no hop makes up.
    error_prefixes: tuple[str, ...] = ()
    roles: Mapping[str, Role] = field(default_factory=dict)


class Catalogue:
    """Making one checks that every row refers to something that is there."""

    def __init__(self, products: Iterable[Product]) -> None:
        self.products = sorted(products, key=lambda product: (product.rank, product.name))
        self.systems = [product for product in self.products if isinstance(product, System)]
        dialects = [system.dialect for system in self.systems]
        self.shapes = {method: both for dialect in dialects for method, both in dialect.shapes.items()}
        self.methods = [method for dialect in dialects for method in dialect.methods]
        self.protocols = PLAIN_PROTOCOLS | {
            name: own for dialect in dialects for name, own in dialect.protocols.items()
        }
        self.rows = Rows(general.FIRST, self.products, general.LAST)
        self.makers_of = lru_cache(256)(self._makers_of)

    def interpreter(self, scope: Scope) -> Interpreter:
        libraries = [product.library for product in self.products if product.library]
        return Interpreter(scope, [system.dialect(scope) for system in self.systems], libraries, self.makers_of, {})

    def role_of(self, method: str) -> Role:
        """Of a method that no system knows, it is safest to assume that it writes."""
        known = (system.roles[method] for system in self.systems if method in system.roles)
        return next(known, None) or Role(writes=method not in self.shapes)

    def product_of(self, headers: str, settings: Mapping[int, int], is_tls: bool = False) -> str:
        makers = self.makers_of(headers, tuple(settings.items()), "", is_tls)
        return "" if makers.double else makers.hop

    def _makers_of(
        self, headers: str, opening: tuple[tuple[int, int], ...], user_agent: str, is_tls: bool = False
    ) -> Makers:
        headers, settings, products = headers.strip().lower(), dict(opening), self.products
        client = next((own.name for own in products if own.library and own.library.marker in user_agent), "")
        named = [own for own in products if own.header and own.header in headers]
        fitting = (own for own in products if own.settings and own.settings(settings))
        found = min(named, key=lambda own: headers.find(own.header)) if named else next(fitting, None)
        if found is None:
            suspects = tuple(own.name for own in products if own.resembles and own.resembles(settings))
            return Makers(suspects=suspects, client=client)
        if found.library:
            return Makers(server=found.name, client=client)
        doubles = (own.name for own in products if own.doubles and own.doubles(settings))
        return Makers(hop=found.name, client=client, double=next(doubles, "") if is_tls and not named else "")
