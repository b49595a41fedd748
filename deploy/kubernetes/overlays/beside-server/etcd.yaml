apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: etcd
  labels: {h2scope: enabled}
spec:
  serviceName: etcd-members
  selector:
    matchLabels: {app.kubernetes.io/name: etcd}
  template:
    metadata:
      labels: {app.kubernetes.io/name: etcd}
    spec:
      containers:
        - name: etcd
          image: my-etcd
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
---
# The members find each other through this one. It has no label, so it is left alone.
apiVersion: v1
kind: Service
metadata:
  name: etcd-members
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: etcd}
  ports:
    - {name: peer, port: 2380}
    - {name: client, port: 2379}
---
apiVersion: v1
kind: Service
metadata:
  name: etcd
  labels: {h2scope: enabled}
spec:
  selector: {app.kubernetes.io/name: etcd}
  ports:
    - {name: client, port: 2379, targetPort: 2379}
