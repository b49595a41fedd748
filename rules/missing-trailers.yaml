# A hop that drops trailers, so no call ever gets its status.
# Go clients report "server closed the stream without sending trailers", although the whole response arrived.
rules:
  - name: missing-trailers
    at: trailers
    do: end_stream
