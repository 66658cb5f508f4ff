# containerd, the kubelet and kube-proxy. Runs in the namespaces of one node.
set -euo pipefail
. "$HERE/common.sh"
NODE=$1 NODE_IP=$(node_ip "$1") NODE_POD_RANGE=$(node_pod_range "$1")
logged() { "$@" &>> "$STATE/logs/$NODE-$1"; }
restarted() { until logged "$@"; do sleep 1; done; }  # As systemd does on a real node.

# The node gets its own copy of each folder that Kubernetes writes to, so nothing lands on the machine.
hostname "$NODE"
mount -t tmpfs tmpfs /run
mount --bind "$STATE/$NODE/lib" /var/lib
mount --bind "$STATE/$NODE/log" /var/log
rm -f /var/lib/kubelet/pod-resources/kubelet.sock

# A new /sys shows this node's interfaces, and its cgroup as the root.
has_cgroup_v2 && unified=true || unified=false
umount --recursive /sys
mount -t sysfs -o ro sysfs /sys
if $unified; then
  mount -t cgroup2 cgroup2 /sys/fs/cgroup
  # A cgroup that hands controllers down may hold no process itself.
  mkdir -p /sys/fs/cgroup/init
  for pid in 1 $$; do echo "$pid" > /sys/fs/cgroup/init/cgroup.procs; done
  await 30 "the node's cgroup to empty" \
    bash -c 'sed -E "s/[a-z_]+/+&/g" /sys/fs/cgroup/cgroup.controllers > /sys/fs/cgroup/cgroup.subtree_control'
else
  mount -t tmpfs tmpfs /sys/fs/cgroup
  for controller in $V1_CONTROLLERS; do  # Without the one named systemd, containerd misses OOM kills.
    options=$(grep -E "[:,=]$controller[:,]" /proc/self/cgroup | cut -d: -f2)
    mount --mkdir -t cgroup -o "${options/name=/none,name=}" cgroup "/sys/fs/cgroup/$controller"
  done
fi

# The kubelet sets these for the whole machine unless it finds them set. Let it find files that say so.
pretend() {
  echo "$2" > "/run/${1//\//.}"
  mount --bind "/run/${1//\//.}" "/proc/sys/$1"
}
pretend kernel/keys/root_maxbytes 25000000
pretend kernel/keys/root_maxkeys 1000000
pretend kernel/panic 10
pretend kernel/panic_on_oops 1
pretend vm/overcommit_memory 1
pretend vm/panic_on_oom 0
mount --make-rshared /  # With the node's pods. The machine's own mounts are already out of reach.

await 60 "the link to the control plane" ip link show eth0
ip link set lo up
ip link set eth0 up
ip address add "$NODE_IP/24" dev eth0
for range in "$POD_RANGE" "$SERVICE_RANGE"; do ip route add "$range" via "$CONTROL_IP"; done
sysctl -qw net.ipv4.ip_forward=1 net.bridge.bridge-nf-call-iptables=1

mkdir /run/cni
fill_in "$HERE/cni.json" > /run/cni/pods.conflist
fill_in "$HERE/containerd.toml" > /run/containerd.toml
fill_in "$HERE/kubelet.yaml" > /run/kubelet.yaml

logged containerd --config /run/containerd.toml &
await 60 containerd ctr --connect-timeout 1s version
# containerd answers before its CRI service is ready, and a kubelet that comes in between exits.
restarted kubelet --config /run/kubelet.yaml --kubeconfig "$PKI/$NODE.conf" --node-ip "$NODE_IP" &
# Each zero means "leave the machine's setting alone".
restarted kube-proxy --kubeconfig "$PKI/kube-proxy.conf" --cluster-cidr "$POD_RANGE" --oom-score-adj 0 \
  --conntrack-max-per-core 0 --conntrack-tcp-timeout-established 0 --conntrack-tcp-timeout-close-wait 0 &
exec sleep infinity
