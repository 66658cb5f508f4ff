"""Installs `spec.pip` into a virtual environment on top of the image's packages, which stay as they are."""

import base64
import contextlib
import os
import re
import subprocess
import sys
import tempfile
import venv
from collections import deque
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from urllib.parse import quote, unquote

from kubetrain.api.errors import MisconfigurationException
from kubetrain.boot.refusal import Setback, without_credentials

_VARIABLE = re.compile(r"\$\{(\w+)\}")  # pip puts the value in its place. That is how a token gets into a URL.
_INCLUDE = re.compile(r"""^\s*(?:-[rc]|--(?:requirem|cons)\w*)[=\s]*(?:"(.+?)"|'(.+?)'|(\S+))""", re.MULTILINE)
_USER = re.compile(r"https?://([^/\s]+)@")
_SECRET_NAME = re.compile("TOKEN|PASSW|SECRET|CREDENTIAL|_KEY$")
_SHORTEST = 8  # Of a text that may be a secret. To hide a shorter one would garble the log.
_BAD_REQUEST = re.compile(
    r"No matching distribution|Invalid requirement|ResolutionImpossible|Could not open requirements file|no such option"
)
_BAD_NETWORK = re.compile(r"Retrying|HTTP error|\(from versions: none\)")  # An index that is down lists no versions.


def secrets_in(lines: list[str]) -> set[str]:
    """`lines` are those of a requirements file in the current folder."""
    named = [f"-r {path}" for name in ("PIP_REQUIREMENT", "PIP_CONSTRAINT") for path in os.getenv(name, "").split()]
    text = "\n".join(_with_included("\n".join([*lines, *named]), Path(), set()))
    found = {os.environ.get(name, "") for name in _VARIABLE.findall(text)}
    # A file that pip fetches from a URL can name variables too.
    found |= {value for name, value in os.environ.items() if _SECRET_NAME.search(name) and len(value) >= _SHORTEST}
    settings = [value for name, value in os.environ.items() if re.match("PIP_|.*_PROXY$", name.upper())]
    for pair in _USER.findall("\n".join([_expanded(text), *settings])):
        user, _, password = pair.partition(":")
        header = base64.b64encode(os.fsencode(f"{unquote(user)}:{unquote(password)}")).decode()
        secret = password or (user if len(user) >= _SHORTEST else "")  # A token can stand alone.
        found |= {secret, unquote(secret), header}
    return {form for value in found for form in (value, value.strip(), quote(os.fsencode(value), safe=""))}


def _with_included(text: str, folder: Path, seen: set[Path]) -> Iterator[str]:
    yield (text := re.sub(r"\\\r?\n", "", text))
    for names in _INCLUDE.findall(_expanded(text)):
        path = folder / "".join(names).removeprefix("file://")
        with contextlib.suppress(OSError, ValueError):  # pip will say so.
            if path.is_file() and path.resolve() not in seen:
                seen.add(path.resolve())
                data = path.read_bytes()
                encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
                yield from _with_included(data.decode(encoding, errors="replace"), path.parent, seen)


def _expanded(text: str) -> str:
    return _VARIABLE.sub(lambda found: os.environ.get(found[1]) or found[0], text)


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
