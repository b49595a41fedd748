"""One file for each proxy, mesh and gRPC library. It exports a `PRODUCT`."""
