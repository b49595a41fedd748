# Adds the admin port to the pod's list of excluded ports. A patch would replace that list, and could so move Raft into
# the mesh. Kustomize can append, but leaves a comma in front where there was no list; the other steps remove it.
apiVersion: builtin
kind: ReplacementTransformer
metadata: {name: append}
replacements:
  - source: {kind: ConfigMap, name: h2scope, fieldPath: data.H2SCOPE_ADMIN, options: {delimiter: ":", index: 1}}
    targets:
      - select: {group: apps, labelSelector: h2scope=enabled}
        fieldPaths: ["spec.template.metadata.annotations.[config.linkerd.io/skip-inbound-ports]"]
        options: {create: true, delimiter: ",", index: 65535}
---
# Only the items of a list can be chosen by their value. The first is there so that one always matches.
apiVersion: builtin
kind: PatchTransformer
metadata: {name: move-out}
target: {group: apps, labelSelector: h2scope=enabled}
patch: |
  - {op: add, path: /scratch, value: [{ports: ","}, {}]}
  - {op: move, from: /spec/template/metadata/annotations/config.linkerd.io~1skip-inbound-ports, path: /scratch/1/ports}
---
apiVersion: builtin
kind: ReplacementTransformer
metadata: {name: drop-the-comma}
replacements:
  - source: {kind: ConfigMap, name: h2scope, fieldPath: data.H2SCOPE_ADMIN, options: {delimiter: ":", index: 1}}
    targets:
      - select: {group: apps, labelSelector: h2scope=enabled}
        fieldPaths: ['scratch.[ports=^\W?,].ports']
---
apiVersion: builtin
kind: PatchTransformer
metadata: {name: move-back}
target: {group: apps, labelSelector: h2scope=enabled}
patch: |
  - {op: move, from: /scratch/1/ports, path: /spec/template/metadata/annotations/config.linkerd.io~1skip-inbound-ports}
  - {op: remove, path: /scratch}
