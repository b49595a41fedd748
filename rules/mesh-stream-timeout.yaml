# A mesh ends every stream at 15 seconds, however busy it is.
# Envoy's max_stream_duration does this. So does its route timeout, 15 seconds by default, once a request has ended.
# The reset comes with no trailers, so Go clients report "stream terminated by RST_STREAM with error code: NO_ERROR".
# Older releases of Envoy send that code, and 1.40 sends INTERNAL_ERROR. For Envoy's idle timer, use `at: {idle: 5m}`.
rules:
  - name: mesh-stream-timeout
    at: {age: 15s}
    do:
      rst_stream: {code: NO_ERROR}
