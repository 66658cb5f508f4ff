{{- define "kubetrain.platform" -}}
{{- with .Values.platform }}{{ $.Files.Get (printf "platforms/%s.yaml" .) }}{{ end }}
{{- end }}

{{/* Empty for no. */}}
{{- define "kubetrain.podMonitorPerJob" -}}
{{- $wanted := or .Values.monitoring.podMonitorPerJob (include "kubetrain.platform" . | fromYaml).podMonitorPerJob }}
{{- if and .Values.monitoring.monitors $wanted }}yes{{ end }}
{{- end }}

{{/* Read by kubetrain_operator.model.settings. */}}
{{- define "kubetrain.settings" -}}
namespace: {{ .Release.Namespace | quote }}
version: {{ .Chart.AppVersion | quote }}
lease: {{ include "kubetrain.name" . | quote }}
watchNamespaces: {{ toJson .Values.watchNamespaces }}
trainerImage: {{ include "kubetrain.image" (list .Values.trainerImage .Chart) | quote }}
{{- $registry := dict "registry" (.Values.runtimeImage.registry | default .Values.trainerImage.registry) }}
runtimeImage: {{ include "kubetrain.image" (list (merge $registry .Values.runtimeImage) .Chart) | quote }}
trainerPullPolicy: {{ .Values.trainerImage.pullPolicy }}
trainerPullSecrets: {{ toJson .Values.trainerImage.pullSecrets }}
{{- $profiles := dict }}
{{- range $layer := list (include "kubetrain.platform" . | fromYaml).profiles .Values.profiles }}
{{- range $name, $fields := $layer }}
{{- $_ := set $profiles $name (append (get $profiles $name | default list) $fields) }}
{{- end }}
{{- end }}
profiles: {{ toJson $profiles }}
gangSchedulers: {{ .Values.gangSchedulers | default dict | toJson }}
costLabels: {{ .Values.monitoring.costLabels | default list | toJson }}
{{- if include "kubetrain.podMonitorPerJob" . }}
podMonitor:
  labels: {{ .Values.monitoring.labels | default dict | toJson }}
  spec: {{ .Files.Get "files/pod-monitor.yaml" | fromYaml | toJson }}
{{- end }}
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
