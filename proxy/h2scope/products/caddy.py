"""Caddy, with reverse_proxy."""

from h2scope.catalogue import Product
from h2scope.diagnosis.settings import setting

# fmt: off
PRODUCT = Product("Caddy", header="caddy",
    rows=[
        setting("caddy-timeout", "timeouts", "age idle response request", "off",
            "Raise or remove the timer in Caddy: `write` or `read_body` under `servers { timeouts }`, which cap a "
            "call's whole time, or `read_timeout` in the transport of reverse_proxy. All are off by default."),
    ])
