# gRPC's negative interop case `max_streams`: the server allows one stream at a time.
# Ten calls made together must all succeed.
rules:
  - name: interop-max-streams
    at: connect
    do:
      settings: {max_concurrent_streams: 1}
