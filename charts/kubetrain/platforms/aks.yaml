# Read from Azure's docs and samples. It has not run on AKS.
profiles:
  # InfiniBand on ND machines, through NVIDIA's network operator and its shared device plugin. Without IPC_LOCK a pod
  # may pin too little memory, and an added capability reaches only root. So the namespace must be at the `privileged`
  # Pod Security level.
  rdma:
    resources:
      limits: {rdma/shared_ib: 1}
    podTemplate:
      spec:
        containers:
          - name: trainer
            securityContext: {runAsUser: 0, capabilities: {add: [IPC_LOCK]}}
  spot:
    nodeSelector: {kubernetes.azure.com/scalesetpriority: spot}
    tolerations:
      - {key: kubernetes.azure.com/scalesetpriority, operator: Exists, effect: NoSchedule}
