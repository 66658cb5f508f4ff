# The first thing that runs in a user's image, under a static busybox, as the image may have no shell and no Python.
# `start.sh STEP [WORD...]` finds the image's Python, and hands over to `python -m kubetrain.boot`.
runtime=${0%/*}

# By its path, or this shell would run its own program of that name.
on_path() {
  case $1 in */*) echo "$1"; return ;; esac
  local IFS=: folder
  for folder in $PATH; do
    [ ! -f "${folder:-.}/$1" ] || [ ! -x "${folder:-.}/$1" ] || echo "${folder:-.}/$1"
  done
}

# The first that has torch, or else the first that is new enough.
find_python() {
  local IFS=$'\n' candidate found
  local probe='import sys
if sys.version_info >= (3, 10): import importlib.util as u; print("torch" if u.find_spec("torch") else "plain")'
  for candidate in $(on_path python3) $(on_path python) /opt/conda/bin/python /opt/venv/bin/python; do
    case $([ -x "$candidate" ] && "$candidate" -c "$probe" 2> /dev/null) in
      *torch) found=$candidate; break ;;
      *plain) found=${found:-$candidate} ;;
    esac
  done
  echo "$found"
}

give_up() {
  cat "$runtime/$1.json" > /dev/termination-log
  { cat "$runtime/$1.txt"; echo; } >&2
  exit 2
}

# The image's own working folder is read-only. A writable one with links to all that is in it takes its place.
# The probe has a name of its own, as the folder may be on a volume that all pods share.
if ! (probe=$(mktemp -d ./.kubetrain-XXXXXX) && rmdir "$probe") 2> /dev/null; then
  for entry in * .[!.]*; do
    [ ! -e "./$entry" ] || ln -sT "${PWD%/}/$entry" "$runtime/../work/$entry" 2> /dev/null
  done
  cd "$runtime/../work"
fi

# The checkout's folder is the kubelet's, and so root's, which git calls dubious ownership.
work=${runtime%/*}/work
if [ -d "$work/.git" ] && [ ! -L "$work/.git" ] && ! grep -qsxF "directory = $work" "$HOME/.gitconfig"; then
  (printf '\n[safe]\ndirectory = %s\n' "$work" >> "$HOME/.gitconfig") 2> /dev/null
fi

if [ -d "$runtime/packages" ]; then
  # On PYTHONPATH too, for the image's own launchers, such as torchrun, which name the image's Python.
  export PATH="$runtime/venv/bin:$PATH" PYTHONPATH="$runtime/packages${PYTHONPATH:+:$PYTHONPATH}"
  python=$runtime/venv/bin/python
  # For torchrun's workers: only this Python reads the .pth files that `pip install -e` leaves.
  export PYTHON_EXEC="${PYTHON_EXEC:-$python}"
else
  python=$(find_python)
fi

if [ -n "$python" ]; then
  export PYTHONPATH="$runtime/python${PYTHONPATH:+:$PYTHONPATH}"
  exec "$python" -m kubetrain.boot "$@"
fi
[ "$1" = command ] || give_up no-python
program=$(on_path "$2" | head -n 1)
[ -x "$program" ] || give_up no-program
shift 2
exec "$program" "$@"
