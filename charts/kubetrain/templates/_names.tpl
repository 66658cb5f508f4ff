{{- define "kubetrain.name" -}}
{{- if contains "kubetrain" .Release.Name }}{{ .Release.Name }}{{ else }}{{ .Release.Name }}-kubetrain{{ end }}
{{- end }}

{{- define "kubetrain.selector" -}}
app.kubernetes.io/name: kubetrain
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "kubetrain.labels" -}}
{{- $ours := merge (include "kubetrain.selector" . | fromYaml) (dict "app.kubernetes.io/version" .Chart.AppVersion) }}
{{- merge $ours (.Values.commonLabels | default dict) | toYaml }}
{{- end }}

{{/* Takes a list: the image's values, and the chart. */}}
{{- define "kubetrain.image" -}}
{{- $image := first . }}
{{- with $image.registry }}{{ . }}/{{ end }}{{ $image.repository }}
{{- with $image.digest }}@{{ . }}{{ else }}:{{ $image.tag | default (last .).AppVersion }}{{ end }}
{{- end }}
