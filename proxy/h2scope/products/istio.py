"""Istio's own settings. On the wire it is Envoy."""

from h2scope.catalogue import Product

PRODUCT = Product("Istio", rank=15, hints={"pass-tls-through": "Istio: tls mode DISABLE in the DestinationRule"})
