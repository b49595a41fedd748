# For pods that Istio already injects. It lets a Prometheus outside the mesh scrape the admin port, and declares the
# protocol of the labelled Service's port 2379, so that Istio need not guess. If clients bring their own TLS, change grpc
# to tls.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
transformers: [exclude-admin-port.yaml]
patches:
  - target: {kind: Service, labelSelector: h2scope=enabled}
    patch: |
      apiVersion: v1
      kind: Service
      metadata:
        name: any
      spec:
        ports:
          - {port: 2379, appProtocol: grpc}
  # Kustomize takes a port that spells out its protocol for another one, and skips the patch that does not fit.
  - target: {kind: Service, labelSelector: h2scope=enabled}
    patch: |
      apiVersion: v1
      kind: Service
      metadata:
        name: any
      spec:
        ports:
          - {port: 2379, protocol: TCP, appProtocol: grpc}
