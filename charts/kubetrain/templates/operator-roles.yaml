{{- $name := include "kubetrain.name" . }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "kubetrain.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}-lease
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "kubetrain.labels" . | nindent 4 }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ $name }}]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}-lease
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "kubetrain.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-lease}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}
{{- range $namespace := .Values.watchNamespaces | default (list "") }}
{{- $kind := ternary "ClusterRole" "Role" (empty $namespace) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ $name }}-operator
  {{- with $namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels:
    {{- include "kubetrain.labels" $ | nindent 4 }}
rules:
  - apiGroups: [kubetrain.dev]
    resources: [trainingjobs]
    verbs: [get, list, watch, patch, delete]
  - apiGroups: [kubetrain.dev]
    # The second lets a pod hold up its job's deletion in the foreground. The operator sets no finalizer.
    resources: [trainingjobs/status, trainingjobs/finalizers]
    verbs: [update]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [services]
    verbs: [list, watch, create]
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims, resourceclaimtemplates]
    verbs: [get]
  {{- if $.Values.gangSchedulers }}
  - apiGroups: [scheduling.volcano.sh, scheduling.run.ai, scheduling.x-k8s.io]
    resources: [podgroups]
    verbs: [create, delete]
  {{- end }}
  {{- if include "kubetrain.podMonitorPerJob" $ }}
  - apiGroups: [monitoring.coreos.com]
    resources: [podmonitors]
    verbs: [create]
  {{- end }}
  - apiGroups: [""]
    resources: [events]
    verbs: [list, create]
  {{- if $.Values.networkPolicy.enabled }}
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [create]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ $name }}-operator
  {{- with $namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels:
    {{- include "kubetrain.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $name }}-operator}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ $.Release.Namespace | quote }}}
{{- end }}
