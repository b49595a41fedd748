# Consul 1.9.1's streaming fault: gRPC connections to the RPC port announce TLS and then go on in plaintext.
# yamux and Raft connections are left alone.
rules:
  - name: consul-tls-byte
    match:
      protocol: consul-grpc
    at: connect
    do:
      prepend: {hex: "03"}
