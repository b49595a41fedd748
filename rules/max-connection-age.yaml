# The server recycles connections, and a long stream outlasts the grace period.
# gRPC's MAX_CONNECTION_AGE: two GOAWAYs with a PING between them. New calls move to a new connection, and whatever is
# still open after the grace is cut. That is grpc-go's way. A grpcio server sends the same GOAWAYs, but then ends
# those calls with the status UNAVAILABLE "max connection age".
rules:
  - name: max-connection-age
    at: {connection_age: 30s}
    do:
      goaway: {graceful: true, debug: max_age, close_after: 5s}
