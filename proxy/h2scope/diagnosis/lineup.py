"""Which products have been found where. Advice names their settings, and no other's."""

from collections import defaultdict
from collections.abc import Sequence

from h2scope.diagnosis.rows import Contributor
from h2scope.state.observations import AboutCall, AboutLink, Makers
from h2scope.state.recent import Recent

_REMEMBERED_CONNECTIONS = 4096


class Lineup:
    def __init__(self, products: Sequence[Contributor]) -> None:
        self._by_port = {str(port): product.name for product in products for port in product.ports}
        self._by_accepts = {product.accepts: product.name for product in products if product.accepts}
        self._libraries = {product.name for product in products if product.library}
        # By listener and role.
        self._upstreams: dict[str | None, dict[str, str]] = defaultdict(dict)
        self._clients: Recent[str] = Recent(_REMEMBERED_CONNECTIONS)

    def note(self, seen: AboutLink) -> None:
        link = seen.link
        makers = link.makers if link.served else None
        if makers and isinstance(seen, AboutCall) and self._by_accepts.get(seen.accepts) in makers.suspects:
            makers = Makers(server=self._by_accepts[seen.accepts])
        self.note_upstream(link.listener.name, link.listener.upstream, makers, link.system or link.listener.system)
        if link.calls:
            self._upstreams[link.listener.name]["by port"] = ""
        if link.makers.client:
            self._clients.set(link.id, link.makers.client)

    def note_upstream(self, listener: str | None, address: str, makers: Makers | None, system: str) -> None:
        """A system is known by the API that is spoken, and by its port until any call has been seen."""
        found = self._upstreams[listener]
        found["system"] = system or found.get("system", "")
        found.setdefault("by port", self._by_port.get(address.rpartition(":")[2], ""))
        if makers is None or not (makers.hop or makers.server):
            return
        # What a header has settled on one connection holds for those that have shown none yet.
        if not (makers.double and found.get("hop") in (makers.hop, makers.double)):
            found |= {"hop": makers.hop, "server": makers.server, "double": makers.double}

    def double(self, listener: str | None) -> str:
        """The product that the hop may just as well be."""
        return self._upstreams[listener].get("double", "")

    def upstream(self, listener: str | None, with_hop: bool = True) -> set[str]:
        """A system has settings of its own for those of the library that it is built on."""
        found = self._upstreams[listener]
        server = found.get("system") or found.get("by port") or found.get("server", "")
        return {found.get("hop", "") * with_hop, self.double(listener) * with_hop, server} - {""}

    def ruled_out(self, listener: str | None) -> set[str]:
        """The libraries whose settings are of no use, as the server is known to be another, or to be a system."""
        servers = self.upstream(listener, with_hop=False)
        return self._libraries - servers if servers else set()

    def client(self, conn: int | None) -> set[str]:
        return {self._clients.get(conn) or ""} - {""}
