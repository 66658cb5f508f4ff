"""Packs a folder into a ConfigMap, which a pod's init container unpacks."""

import base64
import gzip
import hashlib
import io
import itertools
import tarfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from kubetrain.api.errors import MisconfigurationException
from kubetrain.api.names import JOB_LABEL, SOURCE_ARCHIVE
from kubetrain.cli.cluster.folder import IGNORE_FILE, Folder
from kubetrain.cli.cluster.kubectl import Object

MAX_BYTES = 2**20  # Kubernetes' limit for a ConfigMap.
_MAX_FILES = 20_000
_MAX_UNPACKED_BYTES = 64 * 2**20
_MODIFIED = 946684800  # 2000-01-01: the same for each submit, and late enough for the zip files that pip builds.


@dataclass(frozen=True)
class Archive:
    names: list[str]
    data: bytes
    digest: str
    """Of the names, modes and contents alone, so an unchanged folder makes an unchanged job."""

    def config_map(self, job: str) -> Object:
        return {
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": f"{job}-source-{self.digest}", "labels": {JOB_LABEL: job}},
            "immutable": True,
            "binaryData": {SOURCE_ARCHIVE: base64.b64encode(self.data).decode()},
        }


def size_text(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{count} B"


def pack(folder: Folder) -> Archive:
    files = dict(itertools.islice(folder.files(), _MAX_FILES + 1))
    sizes = {name: path.stat().st_size for name, path in files.items()}
    if len(files) > _MAX_FILES:
        raise _too_large(f"has over {_MAX_FILES} files", sizes)
    if sum(sizes.values()) > _MAX_UNPACKED_BYTES:
        raise _too_large(f"holds {size_text(sum(sizes.values()))}", sizes)
    plain = _tar(files)
    data = gzip.compress(plain, compresslevel=6, mtime=0)
    if len(data) > MAX_BYTES:
        raise _too_large(f"packs to {size_text(len(data))}", sizes)
    return Archive(list(files), data, hashlib.sha256(plain).hexdigest()[:10])


def _tar(files: dict[str, Path]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, path in files.items():
            content, entry = path.read_bytes(), tarfile.TarInfo(name)
            entry.size, entry.mtime = len(content), _MODIFIED
            entry.mode = 0o755 if path.stat().st_mode & 0o100 else 0o644
            archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


def _too_large(finding: str, sizes: dict[str, int]) -> MisconfigurationException:
    tops: Counter[str] = Counter()
    for name, size in sizes.items():
        tops["".join(name.partition("/")[:2])] += size
    largest = "".join(f"\n  {size_text(size):>10}  {name}" for name, size in tops.most_common(5))
    return MisconfigurationException(
        f"This folder {finding}, and a ConfigMap takes {size_text(MAX_BYTES)}, compressed. Its largest:{largest}\n"
        f"List what the job does not need in .gitignore or {IGNORE_FILE}. Data belongs on a volume, and more code "
        "than this in `source.git` or in an image (with --no-source)."
    )
