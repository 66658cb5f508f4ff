global:
  scrape_interval: 2s
scrape_configs:
  - job_name: kubetrain
    honor_labels: true  # The operator and the agents set `namespace` and `trainingjob` themselves.
    kubernetes_sd_configs:
      - role: pod
        kubeconfig_file: "@PKI@/admin.conf"
    relabel_configs:
      - action: keep
        source_labels: [__meta_kubernetes_pod_container_port_name, __meta_kubernetes_pod_phase]
        regex: metrics;Running
      - source_labels: [__meta_kubernetes_pod_name]
        target_label: pod
