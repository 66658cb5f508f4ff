{{- /* Whoever has the built-in role `edit` can create pods already, and a TrainingJob gives nothing beyond that. */}}
{{- if .Values.crd.install }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kubetrain-view
  labels:
    {{- include "kubetrain.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [kubetrain.dev]
    resources: [trainingjobs, trainingjobs/status, trainingjobs/scale]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kubetrain-edit
  labels:
    {{- include "kubetrain.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [kubetrain.dev]
    resources: [trainingjobs, trainingjobs/scale]
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
{{- end }}
