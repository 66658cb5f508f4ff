# A host (the control plane or a node) is a process tree in its own namespaces. Killing its first process ends all
# the others, and takes its mounts, links and firewall rules along.
V1_CONTROLLERS="blkio cpu cpuacct cpuset devices freezer memory pids systemd"

# The kernel gives a process id out again, but never with the same start time.
birth_of() { echo "$(< /proc/sys/kernel/random/boot_id):$(cut -d' ' -f22 "/proc/$1/stat" 2> /dev/null)"; }
pid_of() {
  local pid birth
  [[ -e $STATE/$1.pid ]] && read -r pid birth < "$STATE/$1.pid" && [[ $(birth_of "$pid") == "$birth" ]] && echo "$pid"
}
running() { pid_of "$1" > /dev/null; }
stopped() { ! running "$1"; }

on() { nsenter --target "$(pid_of "$1")" --net --mount --pid --uts --ipc --cgroup "${@:2}"; }
inside() { (exec_inside "$@"); }
# The variable tells the cluster tests that they may stop nodes.
exec_inside() { KUBETRAIN_TEST_CLUSTER=$STATE exec nsenter --target "$(pid_of control)" --net "$@"; }

# start_host NAME SCRIPT [CGROUP...]
start_host() {
  local name=$1 script=$2 cgroup pid
  (
    for cgroup in "${@:3}"; do echo "$BASHPID" > "$cgroup/cgroup.procs"; done
    exec env -i PATH=/usr/bin:/bin HOME="$STATE" HERE="$HERE" KUBETRAIN_CACHE="$CACHE" PAUSE_IMAGE="$PAUSE_IMAGE" \
      V1_CONTROLLERS="$V1_CONTROLLERS" setsid unshare --net --mount --uts --ipc --cgroup --pid --fork --mount-proc \
      catatonit -- bash "$HERE/$script" "$name"
  ) < /dev/null &>> "$STATE/logs/$name" &
  await 30 "$name to start" pgrep --parent $!
  pid=$(pgrep --parent $!)
  echo "$pid $(birth_of "$pid")" > "$STATE/$name.pid"
  # Under cgroup v2 the node empties its own cgroup, but cannot see the unshare that started it.
  if has_cgroup_v2 && (($# > 2)); then mkdir -p "$3/init" && echo $! > "$3/init/cgroup.procs"; fi
}

stop_host() {
  local pid
  pid=$(pid_of "$1") || return 0
  kill -KILL "$pid"
  await 120 "$1 to stop" stopped "$1"
}

start_control_plane() {
  start_host control control-plane.sh
  await 180 "the control plane" inside kubectl get serviceaccount default
}

restart_apiserver() {
  on control bash -c 'pid=$(< /run/apiserver.pid); kill -KILL "$pid"; while kill -0 "$pid"; do sleep 0.1; done' 2> /dev/null
  await 180 "the API server" inside kubectl get --raw /readyz
}

# Prints the node's cgroups, after making them.
make_cgroups() {
  if has_cgroup_v2; then
    mkdir -p "/sys/fs/cgroup/kubetrain-$1"
    echo "/sys/fs/cgroup/kubetrain-$1"
    return
  fi
  local controller parent
  for controller in $V1_CONTROLLERS; do
    # Under the caller's own, so that the limits set on the caller hold for the nodes too.
    parent=/sys/fs/cgroup/$controller$(grep -E "[:,=]$controller[:,]" /proc/self/cgroup | cut -d: -f3)
    mkdir -p "$parent/kubetrain-$1"
    [[ $controller != cpuset ]] || cp "$parent"/cpuset.{cpus,mems} "$parent/kubetrain-$1"
    echo "$parent/kubetrain-$1"
  done
}

remove_cgroups() {
  [[ -e $STATE/cgroups ]] || return 0
  local cgroup
  while read -r cgroup; do
    [[ ! -d $cgroup ]] || await 30 "$cgroup to empty" find "$cgroup" -depth -type d -delete
  done < "$STATE/cgroups"
}

start_node() {
  local node=$1 cgroups
  mkdir -p "$STATE/$node/lib" "$STATE/$node/log"
  [[ -d $STATE/$node/lib/containerd ]] || copy_image_store "$STATE/$node/lib/containerd"
  mapfile -t cgroups < <(make_cgroups "$node" | tee -a "$STATE/cgroups")
  start_host "$node" node.sh "${cgroups[@]}"
  inside ip link delete "$node" 2> /dev/null || true
  # A node keeps its hardware address, so that its neighbours find it at once when it comes back.
  inside ip link add "$node" up master lan type veth \
    peer name eth0 address "02:00:00:00:00:0${node#node}" netns "$(pid_of "$node")"
  inside ip route replace "$(node_pod_range "$node")" via "$(node_ip "$node")"
}

node_is_ready() {
  on "$1" test -S /var/lib/kubelet/pod-resources/kubelet.sock &&
    inside kubectl get node "$1" -o json |
    jq -e '.spec.taints == null and (.status.conditions[] | select(.type == "Ready").status == "True")'
}
