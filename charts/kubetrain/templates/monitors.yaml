{{- if and .Values.monitoring.monitors (.Capabilities.APIVersions.Has "monitoring.coreos.com/v1") }}
{{- $name := include "kubetrain.name" . }}
{{- $labels := merge (include "kubetrain.labels" . | fromYaml) (.Values.monitoring.labels | default dict) }}
{{- $metadata := dict "name" $name "namespace" .Release.Namespace "labels" $labels }}
apiVersion: v1
kind: Service
metadata: {{- toYaml $metadata | nindent 2 }}
spec:
  clusterIP: None
  selector: {{- include "kubetrain.selector" . | nindent 4 }}
  ports:
    - {name: metrics, port: 8080}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{- toYaml $metadata | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "kubetrain.selector" . | nindent 6 }}
  endpoints:
    - port: metrics
      interval: 15s
      honorLabels: true  # `namespace` is the job's, not the operator's.
{{- if not (include "kubetrain.podMonitorPerJob" .) }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- toYaml $metadata | nindent 2 }}
spec:
  namespaceSelector:
    {{- with .Values.watchNamespaces }}
    matchNames: {{ toJson . }}
    {{- else }}
    any: true
    {{- end }}
  selector:
    matchExpressions:
      - {key: kubetrain.dev/job, operator: Exists}
  {{- .Files.Get "files/pod-monitor.yaml" | fromYaml | toYaml | nindent 2 }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- toYaml $metadata | nindent 2 }}
spec: {{- .Files.Get "files/alerts.yaml" | fromYaml | toYaml | nindent 2 }}
{{- end }}
