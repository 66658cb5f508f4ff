"""Copies a ConfigMap to the working folder, so that it is writable and does not change under a running job."""

import shutil
import tarfile
import zlib
from pathlib import Path, PurePosixPath

from kubetrain.api.errors import MisconfigurationException
from kubetrain.api.names import SOURCE_ARCHIVE


def copy_config_map(mounted: Path, work: Path) -> None:
    if (mounted / SOURCE_ARCHIVE).is_file():
        try:
            _unpack(mounted / SOURCE_ARCHIVE, work)
        except (
            tarfile.TarError,
            EOFError,
            zlib.error,
            NotADirectoryError,
            IsADirectoryError,
            FileExistsError,
        ) as error:
            raise MisconfigurationException(f"spec.source: cannot unpack {SOURCE_ARCHIVE}: {error}.") from None
    for file in mounted.iterdir():
        if file.is_file() and file.name != SOURCE_ARCHIVE:
            shutil.copy(file, work)


def _unpack(archive: Path, work: Path) -> None:
    """Only files and folders, and only below `work`. Python 3.10's `extractall` would take anything."""
    with tarfile.open(archive, "r:gz") as members:
        for member in members:
            name = PurePosixPath(member.name)
            if name.is_absolute() or ".." in name.parts:
                raise tarfile.TarError(f"{member.name!r} is outside the working folder")
            if member.isdir():
                (work / name).mkdir(parents=True, exist_ok=True)
            elif member.isfile() and (content := members.extractfile(member)):
                (work / name).parent.mkdir(parents=True, exist_ok=True)
                with (work / name).open("wb") as file:
                    shutil.copyfileobj(content, file)
                (work / name).chmod(0o755 if member.mode & 0o100 else 0o644)
            else:
                raise tarfile.TarError(f"{member.name!r} is a link or a device. Pack the file itself")
