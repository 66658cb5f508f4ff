global:
  scrape_interval: 2s
  evaluation_interval: 10s
rule_files: ["@REPO@/charts/kubetrain/files/alerts.yaml"]
# The same as the chart's ServiceMonitor and PodMonitor.
scrape_configs:
  - job_name: kubetrain-operator
    honor_labels: true  # `namespace` is the job's, not the operator's.
    kubernetes_sd_configs: [{role: pod, kubeconfig_file: "@PKI@/admin.conf"}]
    relabel_configs:
      - {action: keep, source_labels: [__meta_kubernetes_pod_label_app_kubernetes_io_name], regex: kubetrain}
      - {action: keep, source_labels: [__meta_kubernetes_pod_container_port_name], regex: metrics}
      - {source_labels: [__meta_kubernetes_pod_name], target_label: pod}

  - job_name: kubetrain-jobs
    sample_limit: 5000
    kubernetes_sd_configs: [{role: pod, kubeconfig_file: "@PKI@/admin.conf"}]
    relabel_configs:
      - {action: keep, source_labels: [__meta_kubernetes_pod_label_kubetrain_dev_job], regex: .+}
      - {action: keep, source_labels: [__meta_kubernetes_pod_container_port_name], regex: metrics}
      - {action: keep, source_labels: [__meta_kubernetes_pod_phase], regex: Running}
      - {source_labels: [__meta_kubernetes_pod_name], target_label: pod}
      - {source_labels: [__meta_kubernetes_namespace], target_label: namespace}
      - {source_labels: [__meta_kubernetes_pod_label_kubetrain_dev_job], target_label: trainingjob}
    metric_relabel_configs:
      - {action: labeldrop, regex: exported_(namespace|trainingjob)}
