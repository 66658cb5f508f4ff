"""Where the examples keep what they fetch."""

import os
import shutil
import subprocess
import urllib.request
from pathlib import Path

from kubetrain.api.errors import MisconfigurationException

_BIBLE = "https://www.gutenberg.org/cache/epub/10/pg10.txt"


def cached(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kubetrain", "examples", name)


def keep(path: Path, data: bytes) -> None:
    """Whole or not at all, as another replica on this machine may be doing the same."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{os.getpid()}.draft")
    draft.write_bytes(data)
    draft.replace(path)


def download(url: str, way_out: str) -> bytes:
    try:
        with urllib.request.urlopen(url, timeout=60) as response:
            return bytes(response.read())
    except OSError as error:
        raise MisconfigurationException(f"Cannot download {url} ({error}). {way_out}") from None


def fetch_bible() -> None:
    """Into `cached("kjv.txt")`: the output of Debian's `bible` (package bible-kjv), else a download."""
    if cached("kjv.txt").exists():
        return
    if shutil.which("bible"):
        text = subprocess.run(["bible", "-l9999", "gen1:1-rev22:21"], capture_output=True, check=True).stdout
    else:
        text = download(_BIBLE, "Set params.text to the path of a text file.")
    keep(cached("kjv.txt"), text)
