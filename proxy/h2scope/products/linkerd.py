"""Linkerd, whose proxy is built on hyper."""

from h2scope.catalogue import Product

# fmt: off
PRODUCT = Product("Linkerd", header="linkerd", hints={
    "opaque-port": "Linkerd: config.linkerd.io/opaque-ports",
})
