# A layer 4 load balancer cuts a connection that has been silent for a minute.
# HAProxy's `timeout server` in tcp mode does this: a FIN under the open streams, with no GOAWAY. grpcio reports
# UNAVAILABLE "Socket closed". A client's keepalive PINGs prevent the cut, as they do with a real balancer.
rules:
  - name: idle-cut
    at: {socket_idle: 60s}
    do:
      close: {how: fin}
