# Read from Amazon's docs and samples. It has not run on EKS.
profiles:
  # EFA through its device plugin, for pods that take a whole p5.48xlarge. Set the number of cards for another type.
  # The image must have libfabric and the aws-ofi-nccl plugin, as AWS's own do and the chart's does not.
  rdma:
    resources:
      requests: {memory: 32000Mi}  # Kubernetes gives huge pages only to a pod that asks for memory or CPU too.
      limits: {vpc.amazonaws.com/efa: 32, hugepages-2Mi: 5120Mi}
    env:
      - {name: FI_PROVIDER, value: efa}
      - {name: FI_EFA_FORK_SAFE, value: "1"}  # Loader workers are forks.
