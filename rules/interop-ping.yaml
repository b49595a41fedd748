# gRPC's negative interop case `ping`: a PING before and after both the headers and the data.
# The call must succeed, and the client must answer all four.
rules:
  - name: interop-ping-before-headers
    at: response
    do: ping
  - name: interop-ping-between
    at: response_message
    do: [ping, ping]
  - name: interop-ping-after-data
    at: trailers
    do: ping
