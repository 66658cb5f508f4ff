# Builds the images and hands them to containerd, moving only the layers that it lacks.
LAYOUT=$CACHE/images       # All images, as one OCI layout.
IMAGE_STORE=$CACHE/store   # A containerd root with the images unpacked. Each new node starts from a copy.
VERSION=$(sed -n 's/^version = "\(.*\)"/\1/p' "$REPO/pyproject.toml")
OPERATOR_IMAGE=localhost/kubetrain-operator:$VERSION
TRAINER_IMAGE=localhost/kubetrain-trainer:$VERSION
RUNTIME_IMAGE=localhost/kubetrain-runtime:$VERSION
TORCH_IMAGE=localhost/kubetrain-torch:1  # The trainer's largest layers, which the next two share.
BARE_IMAGE=localhost/bare-torch:1
FRAMEWORKS_IMAGE=localhost/frameworks:1
BASE_IMAGE=localhost/python:3.11
PAUSE_IMAGE=localhost/pause:1
BUSYBOX_IMAGE=localhost/busybox:1
RELEASE=4be1517  # The commit that tests/cluster/test_upgrade.py upgrades from, and the tag of its images.

# In a mount namespace of its own, so that an interrupted build leaves no mounts behind.
builder() {
  BUILDAH_ISOLATION=chroot unshare --mount buildah --storage-driver overlay \
    --root "$CACHE/buildah/root" --runroot "$CACHE/buildah/run" "$@"
}
image_id() { builder images --quiet "$1" 2> /dev/null; }

# image_from IMAGE FUNCTION OPTION...: unless the image exists, make it of the folder that FUNCTION fills.
image_from() {
  local image=$1 fill=$2 root=$CACHE/rootfs container
  shift 2
  ! image_id "$image" > /dev/null || return 0
  rm -rf --one-file-system "$root"
  mkdir -m 755 "$root"
  "$fill" "$root"
  container=$(builder from scratch)
  builder copy --quiet "$container" "$root" / > /dev/null
  builder config --env PATH=/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin "$@" "$container"
  builder commit --quiet --rm "$container" "$image" > /dev/null
  rm -rf --one-file-system "$root"
}

pause_files() { cp /usr/bin/catatonit "$1/pause"; }

busybox_files() {
  install -D /bin/busybox "$1/bin/busybox"
  chroot "$1" /bin/busybox --install -s /bin
  mkdir -m 1777 "$1/tmp"
}

# Stands in for python:3.11-slim, which is on a registry.
python_files() {
  local sources=/etc/apt/sources.list.d/debian.sources
  [[ -e $sources ]] || sources=/etc/apt/sources.list
  unshare --mount mmdebstrap --quiet --variant=apt --include=ca-certificates,python3-pip,python-is-python3 \
    --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/locale/*' bookworm "$1" "$sources"
  rm -f "$1/usr/lib/python3.11/EXTERNALLY-MANAGED" "$1/etc/resolv.conf"
}

build() {
  # The build borrows the machine's CA bundle, and pip's index and folder of wheels where they are set.
  local lent=(--volume "$CACHE/pip.conf:/etc/pip.conf:ro" --volume /etc/ssl/certs/ca-certificates.crt:/run/ca.crt:ro)
  printf '[global]\ncert = /run/ca.crt\n' > "$CACHE/pip.conf"
  [[ -z ${PIP_INDEX_URL:-} ]] || echo "index-url = $PIP_INDEX_URL" >> "$CACHE/pip.conf"
  if [[ -d ${PIP_FIND_LINKS:-} ]]; then
    echo "find-links = /run/wheels" >> "$CACHE/pip.conf"
    lent+=(--volume "$PIP_FIND_LINKS:/run/wheels:ro")
  fi
  builder build --layers --pull-never --network host "${lent[@]}" \
    --build-arg "OPERATOR_BASE=$BASE_IMAGE" --build-arg "TRAINER_BASE=$BASE_IMAGE" "$@"
}

# [CONTEXT=FOLDER] build_target TARGET IMAGE [OPTION...]
build_target() {
  build --target "$1" --tag "$2" "${@:3}" "${CONTEXT:-$REPO}" &> "$CACHE/build.log" ||
    { tail -n 40 "$CACHE/build.log" >&2; fail "the $1 image did not build. The whole log is $CACHE/build.log"; }
}

# For the tests. They hold none of our code, so they are built again only when their recipe has changed.
build_users_images() {
  local recipe
  recipe=$(cat "$REPO/constraints.txt" "$REPO/Dockerfile" "$HERE/Dockerfile.tests")
  [[ $(cat "$CACHE/buildah/recipe" 2> /dev/null) != "$recipe" ]] || return 0
  build_target torch "$TORCH_IMAGE"
  build_target bare "$BARE_IMAGE" --file "$HERE/Dockerfile.tests"
  build_target frameworks "$FRAMEWORKS_IMAGE" --file "$HERE/Dockerfile.tests"
  echo "$recipe" > "$CACHE/buildah/recipe"
}

has_release() { git -C "$REPO" cat-file -e "$RELEASE^{commit}" 2> /dev/null; }

# By the release's own Dockerfile, but on the layers of torch that the other images have, which take minutes to make.
build_release_images() {
  local recipe source=$CACHE/release target
  recipe="$RELEASE $(image_id "$TORCH_IMAGE")"
  [[ $(cat "$CACHE/buildah/release" 2> /dev/null) != "$recipe" ]] || return 0
  rm -rf "$source"
  mkdir "$source"
  git -C "$REPO" archive "$RELEASE" | tar -x -C "$source"
  sed -i "s|^FROM torch AS|FROM $TORCH_IMAGE AS|" "$source/Dockerfile"
  # With this marker, which is true in the image, the operator's dependencies are the same layer too.
  sed -i "s|\"kopf>=1.45.2|&; python_version >= '3.11'|" "$source/pyproject.toml"
  for target in operator trainer runtime; do
    CONTEXT=$source build_target "$target" "localhost/kubetrain-$target:$RELEASE"
  done
  rm -rf "$source"
  echo "$recipe" > "$CACHE/buildah/release"
}

# A second build waits for the first, and then finds its layers.
build_and_unpack_images() (
  mkdir -p "$CACHE"
  exec 9> "$CACHE/images.lock"
  flock 9
  build_images
  fill_image_store
)

build_images() {
  say "building the images (minutes the first time)"
  image_from "$PAUSE_IMAGE" pause_files --entrypoint '["/pause", "-P"]' --user 65535:65535
  image_from "$BUSYBOX_IMAGE" busybox_files --cmd /bin/sh
  image_from "$BASE_IMAGE" python_files --env LANG=C.UTF-8
  build_target operator "$OPERATOR_IMAGE"
  build_target trainer "$TRAINER_IMAGE"
  build_target runtime "$RUNTIME_IMAGE"
  build_users_images
  local image released=()
  if has_release; then
    build_release_images
    released=(localhost/kubetrain-{operator,trainer,runtime}:"$RELEASE")
  fi
  rm -f "$LAYOUT/index.json"
  for image in "$PAUSE_IMAGE" "$BUSYBOX_IMAGE" "$OPERATOR_IMAGE" "$TRAINER_IMAGE" "$RUNTIME_IMAGE" "$BARE_IMAGE" \
    "$FRAMEWORKS_IMAGE" "${released[@]}"; do
    add_to_layout "$image"
  done
  comm -23 <(ls "$LAYOUT/blobs/sha256") <(blobs_in_use) | (cd "$LAYOUT/blobs/sha256" && xargs -r rm)
}

# buildah compresses every layer on every push, unless it finds the uncompressed one in the layout. So put that there.
add_to_layout() {
  local push=(builder push --quiet --compression-format gzip --compression-level 0 "$1" "oci:$LAYOUT:$1")
  local blobs=$LAYOUT/blobs/sha256 manifest packed plain
  "${push[@]}"
  manifest=$blobs/$(jq -r '.manifests[-1].digest[7:]' "$LAYOUT/index.json")
  while read -r packed plain; do
    [[ $packed == "$plain" ]] || { gunzip < "$blobs/$packed" > "$blobs/draft" && mv "$blobs/draft" "$blobs/$plain"; }
  done < <(paste <(jq -r '.layers[].digest[7:]' "$manifest") \
    <(jq -r '.rootfs.diff_ids[][7:]' "$blobs/$(jq -r '.config.digest[7:]' "$manifest")"))
  jq 'del(.manifests[-1])' "$LAYOUT/index.json" > "$LAYOUT/draft" && mv "$LAYOUT/draft" "$LAYOUT/index.json"
  "${push[@]}"
}

blobs_in_use() (
  cd "$LAYOUT/blobs/sha256"
  manifests=$(jq -r '.manifests[].digest[7:]' ../../index.json)
  { echo "$manifests"; jq -r '(.config, .layers[]).digest[7:]' $manifests; } | sort -u
)

# import_images CTR...: the arguments are the command that reaches a containerd.
import_images() {
  local ctr=("$@" --namespace k8s.io) files
  files=$(comm -23 <(blobs_in_use) <("${ctr[@]}" content list --quiet | cut -d: -f2 | sort) | sed 's|^|blobs/sha256/|')
  tar -C "$LAYOUT" -c oci-layout index.json $files | "${ctr[@]}" images import - > /dev/null
}

# Unpacking torch takes most of a minute, so it is done once, and not on each node of each cluster.
fill_image_store() (
  say "unpacking the images"
  run=$(mktemp -d)
  fill_in "$HERE/containerd.toml" | sed 's/^disabled_plugins = \[/&"io.containerd.grpc.v1.cri", /' > "$run/config.toml"
  unshare --mount --net containerd --config "$run/config.toml" --root "$IMAGE_STORE" --state "$run/state" \
    --address "$run/socket" &> "$CACHE/store.log" &
  containerd=$!
  trap 'kill $containerd; wait $containerd || true; rm -rf "$run"' EXIT
  await 60 "containerd (see $CACHE/store.log)" ctr --address "$run/socket" --connect-timeout 1s version
  import_images ctr --address "$run/socket"
)

# Layers never change, so hard links will do. Only the databases need real copies.
copy_image_store() {
  cp -al "$IMAGE_STORE" "$1"
  (cd "$IMAGE_STORE" && cp --remove-destination --parents ./*/*.db "$1")
}
