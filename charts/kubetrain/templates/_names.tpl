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

{{/* Takes a list: the image's values, and the chart. `make release` notes its registry and digests in the chart. */}}
{{- define "kubetrain.image" -}}
{{- $image := first . }}
{{- $released := (last .).Annotations | default dict | toJson | fromJson }}
{{- $ours := get $released (print "kubetrain.dev/" $image.repository) }}
{{- $registry := $image.registry }}
{{- if and $ours (not $image.tag) (eq (toString $registry) "localhost") }}
{{- $registry = get $released "kubetrain.dev/registry" }}
{{- end }}
{{- with $registry }}{{ . }}/{{ end }}{{ $image.repository }}
{{- with $image.digest | default (ternary $ours "" (not $image.tag)) }}@{{ . }}
{{- else }}:{{ $image.tag | default (last .).AppVersion }}{{ end }}
{{- end }}
