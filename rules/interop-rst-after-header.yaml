# gRPC's negative interop case `rst_after_header`: a reset with code 0 after the response's headers.
# The call must fail.
rules:
  - name: interop-rst-after-header
    at: response_message
    do:
      rst_stream: {code: NO_ERROR}
