"""Products and systems, and a catalogue of them. The app hands its parts to the core, to diagnosis and to the probe."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from h2scope.connection.dialect import Dialect
from h2scope.connection.interpreter import Interpreter
from h2scope.diagnosis import general
from h2scope.diagnosis.cause import Cause
from h2scope.diagnosis.facts import Survey
from h2scope.diagnosis.rows import Row, Rows
from h2scope.diagnosis.symptoms import Symptom
from h2scope.state.scope import Scope
from h2scope.wire.clients import Library
from h2scope.wire.first_bytes import PLAIN_PROTOCOLS


@dataclass(frozen=True)
class Product:
    name: str
    # How to know it as an upstream: by a word in its `server` or `via` header, or else by its opening SETTINGS.
    header: str = ""
    settings: Callable[[Mapping[int, int]], bool] | None = None
    # What it tells an application, if it is a client library.
    library: Library | None = None
    # Its own causes, signs and detectors.
    rows: Sequence[Row] = ()
    # By topic, its part of the general advice. The lowest `rank` is named first, unless one `leads` on that topic.
    hints: Mapping[str, str] = field(default_factory=dict)
    rank: int = 50
    leads: Sequence[str] = ()
    # For the manual: texts that it prints and that never pass the proxy, with what each can mean. ` | ` parts several.
    prints: Mapping[str, Symptom | Cause | list[Cause]] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class System(Product):
    """A server whose traffic h2scope understands."""

    dialect: type[Dialect]
    survey: type[Survey] = Survey
    ports: Sequence[int] = ()
    # How its own errors begin, which no hop makes up.
    error_prefixes: tuple[str, ...] = ()


class Catalogue:
    """Making one checks that every row refers to something that is there."""

    def __init__(self, products: Iterable[Product]) -> None:
        self.products = sorted(products, key=lambda product: (product.rank, product.name))
        self.systems = [product for product in self.products if isinstance(product, System)]
        dialects = [system.dialect for system in self.systems]
        self.shapes = {method: both for dialect in dialects for method, both in dialect.shapes.items()}
        self.protocols = PLAIN_PROTOCOLS | {
            name: own for dialect in dialects for name, own in dialect.protocols.items()
        }
        hints: dict[str, list[str]] = {}
        for product in self.products:
            if unknown := set(product.leads) - product.hints.keys():
                raise ValueError(f"{product.name} leads on {unknown}, but has no hint on it")
            for topic, hint in product.hints.items():
                hints.setdefault(topic, []).insert(0 if topic in product.leads else len(self.products), hint)
        own_rows = [row for product in self.products for row in product.rows]
        self.rows = Rows(general.FIRST, own_rows, general.LAST, hints, [product.name for product in self.products])

    def interpreter(self, scope: Scope) -> Interpreter:
        libraries = [product.library for product in self.products if product.library]
        return Interpreter(scope, [system.dialect(scope) for system in self.systems], libraries, self.product_of, {})

    def product_of(self, headers: str, settings: Mapping[int, int]) -> str:
        headers = headers.strip().lower()
        named = [(headers.find(own.header), own.name) for own in self.products if own.header and own.header in headers]
        fitting = (own.name for own in self.products if own.settings and own.settings(settings))
        return min(named)[1] if named else next(fitting, "")
