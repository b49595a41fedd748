# A mesh ends every stream at 15 seconds, however busy it is.
# That is Envoy's default route timeout. The reset comes with no trailers, so Go clients report "stream terminated by
# RST_STREAM with error code: NO_ERROR". For Envoy's idle timer, use `at: {idle: 5m}`.
rules:
  - name: mesh-stream-timeout
    at: {age: 15s}
    do:
      rst_stream: {code: NO_ERROR}
