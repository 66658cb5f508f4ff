# `make release` builds and pushes the three images, and a copy of this chart that knows their registry and digests.
# An empty tag is that image, or else the chart's appVersion. A digest (sha256:...) wins over the tag.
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

# Settings and profiles for one kind of cluster: openshift, gke, eks or aks. They are in the chart's folder platforms/.
platform: ""

# Fields of a job's spec, for the jobs that leave them open. `default` applies to all jobs, and `spec.profile` lays
# another over it. Each job gets the folder NAMESPACE/NAME under `output`.
profiles: {}
#  default:
#    output: pvc://runs
#  spot:
#    tolerations: [{key: spot, operator: Exists}]
#    podTemplate: {metadata: {labels: {kueue.x-k8s.io/queue-name: spot}}}

# A job whose pods name one of these schedulers gets a PodGroup of that kind: volcano, kai or coscheduling.
gangSchedulers:
  volcano: volcano
  kai-scheduler: kai
  scheduler-plugins-scheduler: coscheduling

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
  # A PodMonitor beside each job in place of one for all, for a Prometheus that keeps a monitor to its own namespace.
  podMonitorPerJob: false
  # The labels of jobs, such as team or project, by which GPU time is counted beside the namespace.
  costLabels: []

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
podLabels: {}
env: []  # As in a container.
podDisruptionBudget:
  enabled: false
  maxUnavailable: 1

# For every object of the chart but the CRD.
commonLabels: {}
