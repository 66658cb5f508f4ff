# What the cluster needs of the machine, and the tools that it installs there.
DEBIAN_PACKAGES=(
  buildah busybox-static catatonit conntrack containerd containernetworking-plugins iproute2 iptables jq mmdebstrap
  openssl runc
)
CONDA_PACKAGES=(
  kubernetes-server=1.34.3 kubernetes-node=1.34.3 kubernetes-client=1.34.3 kubernetes-helm=4.2.0
  etcd=3.4.16 coredns=1.8.4 prometheus=2.34.0
)

has_conda_packages() { [[ $(cat "$TOOLS/packages" 2> /dev/null) == "${CONDA_PACKAGES[*]}" ]]; }

check_machine() {
  local needs=()
  if [[ $(uname -sm) != "Linux x86_64" ]]; then
    needs+=("Linux on x86-64")
  elif ((EUID != 0)); then
    needs+=("root: it creates namespaces, mounts and cgroups")
  else
    unshare --net --mount --pid --fork --mount-proc true 2> /dev/null ||
      needs+=("the right to create namespaces: in a container, run it privileged")
    [[ -w /sys/fs/cgroup/memory ]] || { has_cgroup_v2 && [[ -w /sys/fs/cgroup ]]; } ||
      needs+=("a writable /sys/fs/cgroup")
  fi
  grep -qsx VERSION_CODENAME=bookworm /etc/os-release ||
    needs+=("Debian 12, for its containerd and buildah, and to build the base image from")
  has_conda_packages || command -v micromamba > /dev/null ||
    needs+=("micromamba on the PATH, to install Kubernetes from conda-forge")
  ((${#needs[@]})) || return 0
  {
    echo "hack/cluster cannot run on this machine. It needs:"
    printf '  - %s\n' "${needs[@]}"
    echo "The cluster tests also run on any other cluster: see docs/development.md."
  } >&2
  exit 1
}

# conda-forge's Prometheus lacks it, and installing Debian's whole package would start a server.
install_promtool() (
  cd "$(mktemp -d)"
  trap 'rm -rf "$PWD"' EXIT
  apt-get update -qq
  apt-get download -qq -o APT::Sandbox::User=root prometheus
  dpkg-deb --extract prometheus_*.deb .
  mv usr/bin/promtool "$TOOLS/bin/"
)

install_tools() {
  local package missing=()
  for package in "${DEBIAN_PACKAGES[@]}"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2> /dev/null) == installed ]] || missing+=("$package")
  done
  if ((${#missing[@]})); then
    say "installing ${missing[*]}"
    apt-get update -qq
    # --no-remove: Debian's containerd must not push out the one that a Docker installation uses.
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends --no-remove \
      -o DPkg::Lock::Timeout=300 "${missing[@]}" > /dev/null
  fi
  if ! has_conda_packages; then
    say "installing Kubernetes, Helm and Prometheus into $TOOLS"
    rm -rf "$TOOLS"
    micromamba create --quiet --yes --prefix "$TOOLS" --override-channels --channel conda-forge "${CONDA_PACKAGES[@]}"
    echo "${CONDA_PACKAGES[*]}" > "$TOOLS/packages"
  fi
  [[ -x $TOOLS/bin/promtool ]] || install_promtool
}
