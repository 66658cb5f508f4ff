# The images are not published. Build all three from the Dockerfile, push them, and set the first two registries.
# An empty tag is the chart's appVersion. A digest (sha256:...) wins over the tag.
image:
  registry: localhost
  repository: kubetrain-operator
  tag: ""
  digest: ""
  pullPolicy: IfNotPresent
  pullSecrets: []  # [{name: SECRET}], in the release's namespace

# For jobs that name no image of their own.
trainerImage:
  registry: localhost
  repository: kubetrain-trainer
  tag: ""
  digest: ""
  pullPolicy: IfNotPresent
  pullSecrets: []  # [{name: SECRET}], in each job's namespace

# The init container of jobs that have their own image, a git source or `pip`. It is pulled with the policy and the
# secrets of trainerImage, and from its registry unless one is set here.
runtimeImage:
  registry: ""
  repository: kubetrain-runtime
  tag: ""
  digest: ""

# Empty: all namespaces. Otherwise the operator has rights in these only, and ignores jobs elsewhere.
watchNamespaces: []

# The CRD, and the roles that let a namespace's viewers see jobs and its editors write them. These belong to the whole
# cluster, so switch this off for every release but one. Uninstalling keeps the CRD, and with it all jobs.
crd:
  install: true

# Gives each new job a NetworkPolicy that admits only its own pods, the operator and Prometheus.
networkPolicy:
  enabled: false
  prometheus:  # NetworkPolicy peers
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: monitoring
      podSelector:
        matchLabels:
          app.kubernetes.io/name: prometheus

monitoring:
  # A ServiceMonitor, a PodMonitor and the alert rules. They are left out where the Prometheus operator is not installed.
  monitors: true
  labels:  # kube-prometheus-stack ignores monitors and rules that lack the name of its own release.
    release: kube-prometheus-stack
  # A ConfigMap with the dashboards, for Grafana's sidecar.
  dashboards: true

# The operator's own pods. One leads, and the others stand by.
replicas: 2
resources:
  requests:
    cpu: 100m
    memory: 128Mi
  limits:
    memory: 512Mi
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
podAnnotations: {}
