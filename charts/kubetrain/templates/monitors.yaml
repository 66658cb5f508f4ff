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
  sampleLimit: 5000
  podMetricsEndpoints:
    - port: metrics
      interval: 15s
      # A pod runs its user's code, so Prometheus itself says which job a series belongs to.
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_label_kubetrain_dev_job], targetLabel: trainingjob}
      metricRelabelings:
        - {action: labeldrop, regex: exported_(namespace|trainingjob)}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- toYaml $metadata | nindent 2 }}
spec: {{- .Files.Get "files/alerts.yaml" | fromYaml | toYaml | nindent 2 }}
{{- end }}
