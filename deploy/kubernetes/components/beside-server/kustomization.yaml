# After the sidecar component: puts it in front of the pod's own etcd, and sends port 2379 of any labelled Service to it.
# A headless Service cannot redirect a port, so this also adds an ordinary one, inspected-members.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [service.yaml]
configMapGenerator:
  - name: h2scope
    behavior: merge
    literals:
      # Not loopback: clients, and a mesh's inbound proxy too, dial the pod's address.
      - H2SCOPE_LISTEN=0.0.0.0:12379
      - H2SCOPE_UPSTREAM=127.0.0.1:2379
patches:
  - target: {kind: Deployment|StatefulSet, labelSelector: h2scope=enabled}
    patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: any
      spec:
        template:
          metadata:
            labels: {h2scope-beside: server}
  - target: {kind: Service, labelSelector: h2scope=enabled}
    patch: |
      apiVersion: v1
      kind: Service
      metadata:
        name: any
      spec:
        ports:
          - {port: 2379, targetPort: 12379}
  # Kustomize takes a port that spells out its protocol for another one, and skips the patch that does not fit.
  - target: {kind: Service, labelSelector: h2scope=enabled}
    patch: |
      apiVersion: v1
      kind: Service
      metadata:
        name: any
      spec:
        ports:
          - {port: 2379, protocol: TCP, targetPort: 12379}
