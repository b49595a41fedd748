apiVersion: v1
kind: Service
metadata:
  name: inspected-members
  labels: {h2scope: enabled}
spec:
  selector: {h2scope-beside: server}
  ports:
    - {name: client, port: 2379, targetPort: 12379}
