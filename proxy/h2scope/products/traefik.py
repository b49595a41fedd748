"""Traefik."""

from h2scope.catalogue import Product

PRODUCT = Product("Traefik", header="traefik", hints={"total-timeout": "Traefik: respondingTimeouts.readTimeout"})
