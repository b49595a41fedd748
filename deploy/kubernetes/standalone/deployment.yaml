apiVersion: apps/v1
kind: Deployment
metadata:
  name: h2scope
  labels: {h2scope: enabled}
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: h2scope}
  template:
    metadata:
      labels: {app.kubernetes.io/name: h2scope, h2scope: enabled}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      containers:
        - name: h2scope
          image: h2scope:local
          args: [run]
          envFrom:
            - configMapRef: {name: h2scope}
          env:
            - name: H2SCOPE_ADMIN_TOKEN
              valueFrom:
                secretKeyRef: {name: h2scope-admin, key: token, optional: true}
          ports:
            - {name: h2scope, containerPort: 12379}
            - {name: h2scope-admin, containerPort: 9379}
          # /healthz is about the proxy alone, so trouble upstream never restarts it.
          startupProbe:
            httpGet: {path: /healthz, port: 9379}
            periodSeconds: 1
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /healthz, port: 9379}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: 9379}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 100m, memory: 96Mi}
            # One thread does the work. With less than a whole CPU, throttling would pause lease renewals.
            limits: {cpu: "1", memory: 1Gi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            # Whole directories: a subPath mount would never see a new rule or a renewed certificate.
            - {name: h2scope-rules, mountPath: /etc/h2scope/rules, readOnly: true}
            - {name: h2scope-tls, mountPath: /etc/h2scope/tls, readOnly: true}
      # Unused until the rules or tls component points the proxy at them.
      volumes:
        - name: h2scope-rules
          configMap: {name: h2scope-rules, optional: true}
        - name: h2scope-tls
          secret: {secretName: h2scope-tls, optional: true}
