"""Linkerd, whose proxy is built on hyper."""

from h2scope.catalogue import Product

# fmt: off
PRODUCT = Product("Linkerd", header="linkerd", hints={
    "drops-streams": "linkerd2-proxy before v2.355.0 is built on it",
    "opaque-port": "Linkerd: config.linkerd.io/opaque-ports",
})
