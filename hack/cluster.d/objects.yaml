# Both namespaces are `restricted`, so everything that runs here shows that it passes that level.
apiVersion: v1
kind: Namespace
metadata:
  name: default
  labels: {pod-security.kubernetes.io/enforce: restricted}
---
apiVersion: v1
kind: Namespace
metadata:
  name: kubetrain-system
  labels: {pod-security.kubernetes.io/enforce: restricted}
---
# Both nodes see this one folder, which makes it ReadWriteMany in fact.
apiVersion: v1
kind: PersistentVolume
metadata:
  name: runs
spec:
  accessModes: [ReadWriteMany]
  capacity: {storage: 10Gi}
  hostPath: {path: "@STATE@/volumes/runs"}
  claimRef: {namespace: default, name: runs}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: runs
  namespace: default
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 10Gi}
  storageClassName: ""
  volumeName: runs
