{{- define "kubetrain.name" -}}
{{- if contains "kubetrain" .Release.Name }}{{ .Release.Name }}{{ else }}{{ .Release.Name }}-kubetrain{{ end }}
{{- end }}

{{- define "kubetrain.selector" -}}
app.kubernetes.io/name: kubetrain
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "kubetrain.labels" -}}
{{ include "kubetrain.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}

{{/* Takes a list: the image's values, and the chart. */}}
{{- define "kubetrain.image" -}}
{{- $image := first . }}
{{- with $image.registry }}{{ . }}/{{ end }}{{ $image.repository }}
{{- with $image.digest }}@{{ . }}{{ else }}:{{ $image.tag | default (last .).AppVersion }}{{ end }}
{{- end }}

{{/* Read by kubetrain_operator.model.settings. */}}
{{- define "kubetrain.settings" -}}
namespace: {{ .Release.Namespace | quote }}
lease: {{ include "kubetrain.name" . | quote }}
watchNamespaces: {{ toJson .Values.watchNamespaces }}
trainerImage: {{ include "kubetrain.image" (list .Values.trainerImage .Chart) | quote }}
{{- $registry := dict "registry" (.Values.runtimeImage.registry | default .Values.trainerImage.registry) }}
runtimeImage: {{ include "kubetrain.image" (list (merge $registry .Values.runtimeImage) .Chart) | quote }}
trainerPullPolicy: {{ .Values.trainerImage.pullPolicy }}
trainerPullSecrets: {{ toJson .Values.trainerImage.pullSecrets }}
{{- if .Values.networkPolicy.enabled }}
networkPolicyPeers:
  - namespaceSelector:
      matchLabels:
        kubernetes.io/metadata.name: {{ .Release.Namespace | quote }}
    podSelector:
      matchLabels:
        {{- include "kubetrain.selector" . | nindent 8 }}
  {{- range .Values.networkPolicy.prometheus }}
  - {{ toJson . }}
  {{- end }}
{{- end }}
{{- end }}
