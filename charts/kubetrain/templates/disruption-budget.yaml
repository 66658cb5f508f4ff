{{- if (.Values.podDisruptionBudget).enabled }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "kubetrain.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "kubetrain.labels" . | nindent 4 }}
spec:
  maxUnavailable: {{ dig "maxUnavailable" 1 .Values.podDisruptionBudget | toJson }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "kubetrain.selector" . | nindent 6 }}
{{- end }}
