"""Packs a folder into the archive that each pod unpacks."""

import base64
import gzip
import hashlib
import io
import itertools
import tarfile
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from kubetrain.api.errors import MisconfigurationException
from kubetrain.api.names import SOURCE_ARCHIVE
from kubetrain.api.spec.workload import MAX_SOURCE_BYTES
from kubetrain.client.connection import Object
from kubetrain.client.folder import IGNORE_FILE, Folder

MAX_CONFIG_MAP_BYTES = 2**20  # Kubernetes' own limit.
_MAX_FILES = 20_000
_MODIFIED = 946684800  # 2000-01-01: the same for each submit, and late enough for the zip files that pip builds.


@dataclass(frozen=True)
class Archive:
    names: list[str]
    data: bytes = field(repr=False)
    digest: str
    """The tar file's SHA-256. It covers only names, modes and contents, so the same folder makes the same job."""
    largest: str
    """Lines for an error: the largest parts, and how to leave them out."""
    withheld: dict[str, str]
    """What a user may miss in the pods, with the reason."""
    stored_at: set[tuple[str, str]] = field(default_factory=set, compare=False)
    """The namespaces and locations where this process has found it whole."""

    @property
    def fits_a_config_map(self) -> bool:
        return len(self.data) <= MAX_CONFIG_MAP_BYTES

    @property
    def config_map_name(self) -> str:
        return f"kubetrain-code-{self.digest[:20]}"

    def config_map(self, name: str) -> Object:
        return {
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": name},
            "immutable": True,
            "binaryData": {SOURCE_ARCHIVE: base64.b64encode(self.data).decode()},
        }

    def own_config_map_name(self, job: str) -> str:
        """Earlier releases gave each job a ConfigMap of its own, by this name."""
        return f"{job}-source-{self.digest[:10]}"


def size_text(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{count} B"


def pack(folder: Folder) -> Archive:
    files = dict(itertools.islice(folder.files(), _MAX_FILES + 1))
    sizes = {name: path.stat().st_size for name, path in files.items()}
    if len(files) > _MAX_FILES:
        raise _too_large(f"has over {_MAX_FILES} files", sizes)
    if sum(sizes.values()) > MAX_SOURCE_BYTES:
        raise _too_large(f"holds {size_text(sum(sizes.values()))}", sizes)
    plain = _tar(files)
    data = gzip.compress(plain, compresslevel=6, mtime=0)
    return Archive(list(files), data, hashlib.sha256(plain).hexdigest(), _largest(sizes), folder.withheld)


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
    limit = f"{size_text(MAX_SOURCE_BYTES)} in {_MAX_FILES} files"
    return MisconfigurationException(f"This folder {finding}, and at most {limit} can be shipped.{_largest(sizes)}")


def _largest(sizes: dict[str, int]) -> str:
    tops: Counter[str] = Counter()
    for name, size in sizes.items():
        tops["".join(name.partition("/")[:2])] += size
    lines = "".join(f"\n  {size_text(size):>10}  {name}" for name, size in tops.most_common(5))
    return (
        f" Its largest:{lines}\nList what the job does not need in .gitignore or {IGNORE_FILE}. Data belongs on a "
        "volume, and more code than this in `source.git` or in an image (with --no-source)."
    )
