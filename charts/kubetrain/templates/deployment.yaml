apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "kubetrain.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "kubetrain.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels:
      {{- include "kubetrain.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "kubetrain.labels" . | fromYaml) (.Values.podLabels | default dict) | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "kubetrain.name" . }}
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              {{- include "kubetrain.selector" . | nindent 14 }}
      {{- $optional := merge (dict "imagePullSecrets" .Values.image.pullSecrets) (pick .Values "nodeSelector" "tolerations" "affinity" "priorityClassName") }}
      {{- range $key, $value := $optional }}
      {{- if $value }}
      {{ $key }}: {{ toJson $value }}
      {{- end }}
      {{- end }}
      containers:
        - name: operator
          image: {{ include "kubetrain.image" (list .Values.image .Chart) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          env:
            - name: KUBETRAIN_OPERATOR_SETTINGS
              {{- /* The kubelet would expand a profile's $(NAME), which is meant for a job's pods. */}}
              value: {{ include "kubetrain.settings" . | fromYaml | toJson | replace "$" "$$" | toJson }}
            {{- range .Values.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: metrics, containerPort: 8080}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 1
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 10
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 3
            timeoutSeconds: 10
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          terminationMessagePolicy: FallbackToLogsOnError
