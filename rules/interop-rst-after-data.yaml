# gRPC's negative interop case `rst_after_data`: a reset with code 0 after the whole reply, in place of trailers.
# The call must fail.
rules:
  - name: interop-rst-after-data
    at: trailers
    do:
      rst_stream: {code: NO_ERROR}
