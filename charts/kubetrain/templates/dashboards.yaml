{{- if .Values.monitoring.dashboards }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "kubetrain.name" . }}-dashboards
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "kubetrain.labels" . | nindent 4 }}
    grafana_dashboard: "1"
data:
  {{- range $path, $_ := .Files.Glob "dashboards/*.json" }}
  kubetrain-{{ base $path }}: {{ $.Files.Get $path | fromJson | toJson | quote }}
  {{- end }}
{{- end }}
