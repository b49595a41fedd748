"""The rows that hold for any HTTP/2 peer, in the order in which they are asked: the most specific first."""

from h2scope.diagnosis import health, hops, reaching, stalls, tls
from h2scope.diagnosis.calls import answers, capacity, cuts, failing, goaways, sizes, timeouts, violations
from h2scope.diagnosis.openings import detector, protocols, visibility
from h2scope.diagnosis.rows import rows_in

# The systems' and products' own rows are asked between these two.
FIRST = rows_in(hops)
LAST = rows_in(
    health,
    reaching,
    tls,
    detector,
    visibility,
    sizes,
    goaways,
    cuts,
    capacity,
    violations,
    timeouts,
    answers,
    failing,
    protocols,
    stalls,
)
