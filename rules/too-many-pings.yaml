# The server loses patience with a client's keepalive.
# grpc-go, and so etcd and Consul, sends this GOAWAY at the third PING that comes too early, and then closes. With a
# keepalive of one second, that is about three seconds into a quiet connection. The client then doubles its interval.
# A real server forgives a client that it keeps answering. This rule ends every connection, so any client can be tried.
rules:
  - name: too-many-pings
    at: {connection_age: 3s}
    do:
      goaway: {code: ENHANCE_YOUR_CALM, debug: too_many_pings, close_after: 0s}
