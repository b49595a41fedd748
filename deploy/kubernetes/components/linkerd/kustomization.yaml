# For pods that Linkerd already injects. It lets a Prometheus outside the mesh scrape the admin port.
# The traffic's own port is left as the mesh would treat it: marking it opaque would hide the mesh's HTTP/2 faults.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
transformers: [exclude-admin-port.yaml]
