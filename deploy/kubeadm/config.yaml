# For the static pod. Copy it to /etc/kubernetes/h2scope/config.yaml, and put in your members' addresses.
# Give kube-apiserver: --etcd-servers=https://127.0.0.1:12379,https://127.0.0.1:12380,https://127.0.0.1:12381
listeners:
  - {name: etcd-1, listen: "127.0.0.1:12379", upstream: "https://192.0.2.1:2379"}
  - {name: etcd-2, listen: "127.0.0.1:12380", upstream: "https://192.0.2.2:2379"}
  - {name: etcd-3, listen: "127.0.0.1:12381", upstream: "https://192.0.2.3:2379"}

# To the API server, h2scope is this node's etcd, whose certificate is valid for 127.0.0.1.
listen_cert: /etc/kubernetes/pki/etcd/server.crt
listen_key: /etc/kubernetes/pki/etcd/server.key
listen_cacert: /etc/kubernetes/pki/etcd/ca.crt

# To etcd, it is the API server.
cert: /etc/kubernetes/pki/apiserver-etcd-client.crt
key: /etc/kubernetes/pki/apiserver-etcd-client.key
cacert: /etc/kubernetes/pki/etcd/ca.crt

admin: 127.0.0.1:9379
faults: "off"
