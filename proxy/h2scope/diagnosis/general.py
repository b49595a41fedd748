"""The rows that hold for any HTTP/2 peer, in the order in which they are asked: the most specific first."""

from h2scope.diagnosis import (
    absence,
    addresses,
    crowds,
    health,
    hops,
    own_certificates,
    probing,
    reaching,
    settings,
    stalls,
    tls,
)
from h2scope.diagnosis.calls import (
    answers,
    capacity,
    cuts,
    failing,
    goaways,
    impatience,
    keepalives,
    quotas,
    requests,
    retries,
    separators,
    services,
    sizes,
    spells,
    timeouts,
    violations,
)
from h2scope.diagnosis.load import heavy, slow, whereabouts
from h2scope.diagnosis.openings import detector, offers, protocols, tunnels, visibility
from h2scope.diagnosis.rows import rows_in

# The systems' and products' own rows are asked between these two.
FIRST = rows_in(hops, crowds)
LAST = rows_in(
    health, reaching, tls, offers, detector, visibility, settings, sizes, goaways, requests, keepalives, cuts,
    capacity, violations, quotas, timeouts, answers, failing, separators, services, impatience, spells, protocols,
    stalls, absence, probing, tunnels, own_certificates, addresses, retries, heavy, whereabouts, slow,
)  # fmt: skip
