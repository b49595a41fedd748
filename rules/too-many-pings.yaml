# The server loses patience with a client's keepalive.
# grpc-go, and so etcd and Consul, sends this GOAWAY at the third PING that comes too early, and closes. With a
# keepalive of one second, that is after three seconds of a quiet stream. The client then doubles its interval.
rules:
  - name: too-many-pings
    at: {idle: 3s}
    do:
      goaway: {code: ENHANCE_YOUR_CALM, debug: too_many_pings, close_after: 0s}
