"""Installs `spec.pip` into a virtual environment on top of the image's packages, which stay as they are."""

import os
import re
import subprocess
import sys
import tempfile
import venv
from collections import deque
from importlib.machinery import PathFinder
from pathlib import Path

from kubetrain.api.errors import MisconfigurationException
from kubetrain.boot.pip_secrets import secrets_in
from kubetrain.boot.refusal import Setback, without_credentials

_BAD_REQUEST = re.compile(
    r"No matching distribution|Invalid requirement|ResolutionImpossible|Could not open requirements file|no such option"
)
_BAD_NETWORK = re.compile(r"Retrying|HTTP error|\(from versions: none\)")  # An index that is down lists no versions.


def install(lines: list[str], runtime: Path) -> None:
    """With `--target`, pip would not see the image's torch, and would fetch another for whatever depends on it."""
    venv.create(runtime / "venv", symlinks=True)
    packages = next((runtime / "venv/lib").glob("python*/site-packages"))
    images = [entry for entry in sys.path if entry and not Path(entry).is_relative_to(runtime)]
    (packages / "~image.pth").write_text("".join(f"import site; site.addsitedir({entry!r})\n" for entry in images))

    # On the path only: setuptools' import hook takes a search for pip as a sign to switch itself off.
    pip = ["-m", "pip"] if PathFinder.find_spec("pip") else [f"{next((runtime / 'pip').glob('*.whl'))}/pip"]
    options = ["--no-input", "--no-cache-dir", "--disable-pip-version-check", "--progress-bar=off"]
    hidden = secrets_in(lines)
    said: deque[str] = deque(maxlen=200)
    # In the working folder, as `-r FILE` is relative to the file that says it.
    with tempfile.NamedTemporaryFile("w", dir=".", prefix=".spec.pip-", encoding="utf-8") as file:
        print(*lines, sep="\n", file=file, flush=True)
        with subprocess.Popen(
            [runtime / "venv/bin/python", *pip, "install", *options, "--requirement", file.name],
            env={**os.environ, "PIP_USER": "0"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        ) as process:
            for line in process.stdout or ():
                said.append(without_credentials(line, hidden))
                print(said[-1], end="", flush=True)
    if process.returncode:
        text = "".join(said)
        is_final = _BAD_REQUEST.search(text) and not _BAD_NETWORK.search(text)
        ending = "".join(list(said)[-8:]).strip()[-1500:]
        raise (MisconfigurationException if is_final else Setback)(f"spec.pip: pip failed:\n{ending}")
    (runtime / "packages").symlink_to(packages)
