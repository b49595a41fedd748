# gRPC's negative interop case `goaway`: a GOAWAY once the first call has arrived.
# That call and the next must both succeed, on two connections.
rules:
  - name: interop-goaway
    times: 1
    do:
      goaway: {last_stream: current}
