apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
volumePluginDir: /run/volume-plugins

tlsCertFile: "@PKI@/@NODE@.crt"
tlsPrivateKeyFile: "@PKI@/@NODE@.key"
authentication:
  x509: {clientCAFile: "@PKI@/ca.crt"}

clusterDomain: cluster.local
clusterDNS: ["@CONTROL_IP@"]
resolvConf: ""  # Pods never learn of the machine's own resolver.

# Take the machine as it is, and ask for nothing that needs CAP_SYS_RESOURCE.
cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false
oomScoreAdj: 0
maxOpenFiles: 20000

# The disk is the machine's, and there is no registry to pull an image from again.
evictionHard: {memory.available: 100Mi}
imageGCHighThresholdPercent: 100
