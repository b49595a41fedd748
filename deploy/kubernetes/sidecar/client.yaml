apiVersion: apps/v1
kind: Deployment
metadata:
  name: my-client
  labels: {h2scope: enabled}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: my-client}
  template:
    metadata:
      labels: {app.kubernetes.io/name: my-client}
    spec:
      containers:
        - name: my-client
          image: my-client
          env:
            - {name: ETCD_ENDPOINTS, value: "127.0.0.1:12379"}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
