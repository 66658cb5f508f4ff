"""What a task needs of the user's image."""

import importlib.metadata
import importlib.util
import os
import re
import shutil
import sys
import zipfile
from pathlib import Path

from kubetrain.api.errors import MisconfigurationException

_OLDEST_TORCH = (2, 9)


def fit_for_a_task(runtime: Path) -> None:
    _check_torch()
    if importlib.util.find_spec("numpy") is None:  # torch installs without it, but torch.distributed needs it.
        python = ".".join(map(str, sys.version_info[:2]))
        wheel = next((runtime / "numpy" / python).glob("*.whl"), None)
        if wheel is None:
            raise MisconfigurationException(
                f"The image has no NumPy, and kubetrain brings none for Python {python}. Add numpy to spec.pip."
            )
        with zipfile.ZipFile(wheel) as files:
            files.extractall(runtime / "python/kubetrain/spares")
    shutil.rmtree(runtime / "numpy", ignore_errors=True)


def _check_torch() -> None:
    if importlib.util.find_spec("torch") is None:
        raise MisconfigurationException(
            f"The image has no torch that {sys.executable} can import as user {os.getuid()}. Use an image with torch "
            "2.9 or newer, installed outside /root, or add torch to spec.pip. If it was installed with `pip install "
            "--user`, set PYTHONUSERBASE in spec.env to that user's .local folder, as HOME is replaced."
        )
    try:
        version = importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        return  # A source tree on the path.
    if tuple(map(int, re.findall("[0-9]+", version)[:2])) < _OLDEST_TORCH:
        raise MisconfigurationException(
            f"The image has torch {version}, and a task needs 2.9 or newer. Use a newer image, or run your code as a "
            "script, which takes any torch."
        )
