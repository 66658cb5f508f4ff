# Read from Google's docs and samples. It has not run on GKE.
profiles:
  # GPUDirect RDMA on A3 Ultra and A4 machines, for pods that take all 8 GPUs. The cluster needs the networks rdma-0 to
  # rdma-7 and Google's NCCL installer. The host's folder needs a namespace at the `privileged` Pod Security level.
  rdma:
    env:
      - {name: LD_LIBRARY_PATH, value: "/usr/local/gib/lib64:/usr/local/nvidia/lib64"}
      - {name: NCCL_NET, value: gIB}  # So that a broken set-up fails, and does not fall back to TCP.
    volumes:
      - {name: gib, hostPath: {path: /home/kubernetes/bin/gib}}
    volumeMounts:
      - {name: gib, mountPath: /usr/local/gib, readOnly: true}
    podTemplate:
      metadata:
        annotations:
          networking.gke.io/default-interface: eth0
          networking.gke.io/interfaces: >-
            [{"interfaceName": "eth0", "network": "default"},
            {"interfaceName": "eth2", "network": "rdma-0"}, {"interfaceName": "eth3", "network": "rdma-1"},
            {"interfaceName": "eth4", "network": "rdma-2"}, {"interfaceName": "eth5", "network": "rdma-3"},
            {"interfaceName": "eth6", "network": "rdma-4"}, {"interfaceName": "eth7", "network": "rdma-5"},
            {"interfaceName": "eth8", "network": "rdma-6"}, {"interfaceName": "eth9", "network": "rdma-7"}]
  spot:
    nodeSelector: {cloud.google.com/gke-spot: "true"}
    tolerations:
      - {key: cloud.google.com/gke-spot, operator: Exists, effect: NoSchedule}
