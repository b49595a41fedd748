# A layer 4 load balancer cuts a connection that has been silent for a minute.
# HAProxy's `timeout server` in tcp mode does this: a FIN under the open streams, with no GOAWAY. grpcio reports
# UNAVAILABLE "Socket closed". This rule counts silence in calls, so unlike a real balancer it ignores PINGs.
rules:
  - name: idle-cut
    at: {connection_idle: 60s}
    do:
      close: {how: fin}
