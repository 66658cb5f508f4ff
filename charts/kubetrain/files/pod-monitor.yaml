# How Prometheus scrapes training pods: the spec of a PodMonitor, but for its selectors.
sampleLimit: 5000
podMetricsEndpoints:
  - port: metrics
    interval: 15s
    # A pod runs its user's code, so Prometheus itself says which job a series belongs to.
    relabelings:
      - {sourceLabels: [__meta_kubernetes_pod_label_kubetrain_dev_job], targetLabel: trainingjob}
    metricRelabelings:
      - {action: labeldrop, regex: exported_(namespace|trainingjob)}
