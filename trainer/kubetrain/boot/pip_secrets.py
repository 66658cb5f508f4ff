"""The texts that pip is given and must not show."""

import base64
import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote, unquote

_VARIABLE = re.compile(r"\$\{(\w+)\}")  # pip puts the value in its place. That is how a token gets into a URL.
_INCLUDE = re.compile(r"""^\s*(?:-[rc]|--(?:requirem|cons)\w*)[=\s]*(?:"(.+?)"|'(.+?)'|(\S+))""", re.MULTILINE)
_USER = re.compile(r"https?://([^/\s]+)@")
_SECRET_NAME = re.compile("TOKEN|PASSW|SECRET|CREDENTIAL|_KEY$")
_SHORTEST = 8  # Of a text that may be a secret. To hide a shorter one would garble the log.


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
