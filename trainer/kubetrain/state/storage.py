"""An output's files, on a disk or in an object store. A file that `write` makes appears whole or not at all."""

import contextlib
import os
import shutil
import tempfile
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import ClassVar

from kubetrain.api.errors import MisconfigurationException
from kubetrain.api.location import is_in_object_store, resolve

Bytes = bytes | memoryview


class Storage(ABC):
    """Names are relative, with `/`. Every failure is an OSError; a missing file is a FileNotFoundError."""

    copies_folder: ClassVar[Path | None] = None
    """Where local copies go, if someone clears that up after a process that was killed."""

    def __init__(self, location: str) -> None:
        self.location = location.rstrip("/") or location

    @abstractmethod
    def read(self, name: str, start: int = 0, size: int | None = None) -> bytes: ...

    @abstractmethod
    def write(self, name: str, chunks: Iterable[Bytes], *, must_be_new: bool = False) -> None: ...

    @abstractmethod
    def exists(self, name: str) -> bool: ...

    @abstractmethod
    def names_in(self, folder: str) -> list[str]:
        """Empty if there is no such folder."""

    @abstractmethod
    def remove(self, name: str) -> None:
        """A file or a whole folder, if it is there."""

    @abstractmethod
    def local_copy(self, name: str, *, fetch: bool = True) -> Path:
        """A path on this machine for a file or folder. Changes to it are only safe after `publish`."""

    @abstractmethod
    def publish(self, name: str) -> None: ...

    def read_if_there(self, name: str) -> bytes | None:
        try:
            return self.read(name)
        except FileNotFoundError:
            return None

    @contextlib.contextmanager
    def replacing(self, name: str) -> Iterator[Path]:
        """For libraries that write to a path: the file takes the place of `name` when the block ends."""
        with tempfile.TemporaryDirectory() as folder:
            yield (draft := Path(folder, "draft"))
            self.write(name, chunks_of(draft))


def chunks_of(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while chunk := file.read(16 * 2**20):
            yield chunk


class DiskStorage(Storage):
    def __init__(self, location: str, root: Path) -> None:
        super().__init__(location)
        self._root = root.expanduser().absolute()

    def read(self, name: str, start: int = 0, size: int | None = None) -> bytes:
        with (self._root / name).open("rb") as file:
            file.seek(start)
            return file.read(size)

    def write(self, name: str, chunks: Iterable[Bytes], *, must_be_new: bool = False) -> None:
        if must_be_new:
            # In place, for many network and FUSE file systems have no hard links to do this with a draft.
            with self.local_copy(name).open("xb") as file:
                file.writelines(chunks)
        else:
            with self.replacing(name) as draft, draft.open("wb") as file:
                file.writelines(chunks)

    @contextlib.contextmanager
    def replacing(self, name: str) -> Iterator[Path]:
        path = self.local_copy(name)
        draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.draft")
        try:
            draft.touch()
            mode = draft.stat().st_mode
            yield draft
            draft.chmod(mode)  # A library may have put a private temporary file in its place.
            _sync(draft)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # Not every file system can sync a folder.
            _sync(path.parent)

    def exists(self, name: str) -> bool:
        return (self._root / name).exists()

    def names_in(self, folder: str) -> list[str]:
        try:
            return sorted(path.name for path in (self._root / folder).iterdir())
        except FileNotFoundError:
            return []

    def remove(self, name: str) -> None:
        if (path := self._root / name).is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)

    def local_copy(self, name: str, *, fetch: bool = True) -> Path:
        path = self._root / name
        if not path.parent.is_dir():
            path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def publish(self, name: str) -> None:
        if (path := self._root / name).is_file():
            _sync(path)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def open_storage(location: str) -> Storage:
    if not is_in_object_store(location):
        return DiskStorage(location, Path(resolve(location)))
    from kubetrain.state.object_store import ObjectStore  # fsspec stays off the start-up path of other jobs.

    try:
        return ObjectStore(location)
    except ImportError as error:
        raise MisconfigurationException(f"{location} needs a package that is not installed: {error}") from error
