"""One folder for each server that h2scope understands. It exports a `System` as `PRODUCT`."""
