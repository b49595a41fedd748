"""What dialling shows of the addresses behind an upstream's name."""

from collections.abc import Iterator

from h2scope.diagnosis.cause import Kind, Outcome, Resolved
from h2scope.diagnosis.detector import Detector, sees
from h2scope.state.observations import AddressTried

# fmt: off
ADDRESS_DEAD = Kind("upstream-address-dead", "warning",
    "The upstream's name has several addresses. One of them takes no connection, while another does.",
    "Take that address out of the name's records, or restore the server or the route behind it. h2scope uses the "
    "other addresses meanwhile. Clients that dial the name themselves may fail, or wait for their own timeout.",
    needs="a proxy", is_real=True)
# fmt: on


class Addresses(Detector):
    @sees(AddressTried)
    def tried(self, seen: AddressTried) -> Iterator[Outcome]:
        if seen.error:
            summary = f"the address {seen.address} of {seen.name} takes no connection, though another does"
            evidence = [f"dialling {seen.address}: {seen.error}", f"{seen.other} took the connection instead"]
            yield ADDRESS_DEAD.seen(summary, evidence, "certain", key=seen.address)
        else:
            yield Resolved(ADDRESS_DEAD, key=seen.address)
