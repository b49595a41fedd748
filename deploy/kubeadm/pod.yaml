# A static pod between kube-apiserver and etcd. Copy it to /etc/kubernetes/manifests/h2scope.yaml: see docs/kubernetes.md.
apiVersion: v1
kind: Pod
metadata:
  name: h2scope
  namespace: kube-system
  labels: {component: h2scope, tier: control-plane}
spec:
  hostNetwork: true
  # The API server depends on it, so it has the same priority.
  priorityClassName: system-node-critical
  priority: 2000001000
  automountServiceAccountToken: false
  enableServiceLinks: false
  containers:
    - name: h2scope
      image: h2scope:local
      imagePullPolicy: IfNotPresent
      args: [run, --config, /etc/kubernetes/h2scope/config.yaml]
      # /healthz is about the proxy alone, so trouble in etcd never restarts it.
      startupProbe:
        httpGet: {host: 127.0.0.1, path: /healthz, port: 9379}
        periodSeconds: 1
        failureThreshold: 240
      # As patient as the probes of etcd and the API server, since a restart cuts every watch.
      livenessProbe:
        httpGet: {host: 127.0.0.1, path: /healthz, port: 9379}
        timeoutSeconds: 15
        failureThreshold: 8
      resources:
        # No limit on CPU: throttling would delay every request of the cluster.
        requests: {cpu: 250m, memory: 128Mi}
        limits: {memory: 1Gi}
      securityContext:
        # kubeadm's keys can be read only by their owner, root. That needs no capability.
        runAsUser: 0
        runAsGroup: 0
        readOnlyRootFilesystem: true
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
        seccompProfile: {type: RuntimeDefault}
      volumeMounts:
        - {name: config, mountPath: /etc/kubernetes/h2scope, readOnly: true}
        - {name: ca, mountPath: /etc/kubernetes/pki/etcd/ca.crt, readOnly: true}
        - {name: server-cert, mountPath: /etc/kubernetes/pki/etcd/server.crt, readOnly: true}
        - {name: server-key, mountPath: /etc/kubernetes/pki/etcd/server.key, readOnly: true}
        - {name: client-cert, mountPath: /etc/kubernetes/pki/apiserver-etcd-client.crt, readOnly: true}
        - {name: client-key, mountPath: /etc/kubernetes/pki/apiserver-etcd-client.key, readOnly: true}
  # Single files, because their folders also hold the keys of the CAs. `kubeadm certs renew` rewrites them in place.
  volumes:
    - {name: config, hostPath: {type: Directory, path: /etc/kubernetes/h2scope}}
    - {name: ca, hostPath: {type: File, path: /etc/kubernetes/pki/etcd/ca.crt}}
    - {name: server-cert, hostPath: {type: File, path: /etc/kubernetes/pki/etcd/server.crt}}
    - {name: server-key, hostPath: {type: File, path: /etc/kubernetes/pki/etcd/server.key}}
    - {name: client-cert, hostPath: {type: File, path: /etc/kubernetes/pki/apiserver-etcd-client.crt}}
    - {name: client-key, hostPath: {type: File, path: /etc/kubernetes/pki/apiserver-etcd-client.key}}
