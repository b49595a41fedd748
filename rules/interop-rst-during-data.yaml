# gRPC's negative interop case `rst_during_data`: a reset with code 0 halfway through the reply.
# The case's reply has 314159 bytes. The call must fail.
rules:
  - name: interop-rst-during-data
    at: response_message
    do:
      - truncate: {bytes: 157079}
      - rst_stream: {code: NO_ERROR}
