"""Caddy, with reverse_proxy."""

from h2scope.catalogue import Product
from h2scope.diagnosis.calls import timeouts
from h2scope.diagnosis.cause import Cause
from h2scope.diagnosis.signs import ends

# fmt: off
PRODUCT = Product("Caddy", header="caddy",
    rows=[
        Cause("caddy-timeout", timeouts.STREAM_TIMEOUT,
            "Raise or remove the timer in Caddy: `write` or `read_body` under `servers { timeouts }`, which cap a "
            "call's whole time, or `read_timeout` in the transport of reverse_proxy. All are off by default.",
            when=ends(product="Caddy")),
    ])
