# Paths, addresses and small functions, for hack/cluster and for the scripts that it starts.
REPO=$(cd "$HERE/../.." && pwd)
CACHE=${KUBETRAIN_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/kubetrain}
TOOLS=$CACHE/tools
STATE=$CACHE/cluster  # All that `down` removes.
PKI=$STATE/pki
NODES=(node1 node2)

# These addresses exist only in the cluster's own network namespaces, which have no route out.
CONTROL_IP=10.200.0.1
SERVICE_RANGE=10.96.0.0/16
POD_RANGE=10.244.0.0/16
node_ip() { echo "10.200.0.1${1#node}"; }
node_pod_range() { echo "10.244.${1#node}.0/24"; }

export PATH=$TOOLS/bin:$PATH:/usr/sbin:/sbin
export KUBECONFIG=$PKI/admin.conf KUBECACHEDIR=$STATE/kubectl
export HELM_CACHE_HOME=$STATE/helm HELM_CONFIG_HOME=$STATE/helm HELM_DATA_HOME=$STATE/helm

say() { printf '%4ds  %s\n' "$SECONDS" "$*"; }
fail() { echo "hack/cluster: $*" >&2; exit 1; }

# await SECONDS WHAT COMMAND...: wait until the command succeeds.
await() {
  local limit=$1 what=$2 start=$SECONDS
  shift 2
  until "$@" &> /dev/null; do
    ((SECONDS - start < limit)) || fail "gave up waiting for $what after $limit s"
    sleep 0.25
  done
}

# fill_in FILE: print it with each @NAME@ replaced by that variable.
fill_in() {
  local text
  text=$(< "$1")
  while [[ $text =~ @([A-Z_]+)@ ]]; do text=${text//"${BASH_REMATCH[0]}"/"${!BASH_REMATCH[1]}"}; done
  echo "$text"
}

has_cgroup_v2() { [[ -e /sys/fs/cgroup/cgroup.controllers ]]; }
