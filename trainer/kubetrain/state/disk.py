"""Storage in a folder, which may be on a network or FUSE mount. It needs rename and append, and no chmod or links."""

import contextlib
import errno
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

from kubetrain.api.errors import FieldError
from kubetrain.state.storage import Bytes, Storage, chunks_of, files_under

_DRAFT = re.compile(r"\..+\.[0-9a-f]{8}\.draft")
_UNSUPPORTED = (errno.ENOSYS, errno.ENOTSUP, errno.EINVAL)
_CACHING_FILE_SYSTEMS = ("nfs", "cifs", "smb", "fuse", "ceph", "lustre", "gpfs", "beegfs", "weka", "9p", "virtiofs")


class DiskStorage(Storage):
    def __init__(self, location: str, root: Path) -> None:
        super().__init__(location)
        self._root = root.expanduser().absolute()
        self._device: int | None = None
        self._strays: set[Path] = set()

    def read(self, name: str, start: int = 0, size: int | None = None) -> bytes:
        with (self._root / name).open("rb") as file:
            file.seek(start)
            return file.read(size)

    def write(self, name: str, chunks: Iterable[Bytes], *, must_be_new: bool = False, size: int | None = None) -> None:
        path = self.local_copy(name)
        if must_be_new:
            # In place, for many network and FUSE file systems have no hard links to do this with a draft.
            file = path.open("xb")
            try:
                with file:
                    file.writelines(chunks)
            except BaseException:
                with contextlib.suppress(OSError):
                    path.unlink()
                raise
            return
        with self._draft_of(path) as draft:
            with draft.open("wb") as file:
                file.writelines(chunks)
            _put_in_place(draft, path)

    @contextlib.contextmanager
    def _drafting(self) -> Iterator[Path]:
        # A folder, so that it also holds the temporary files of whatever writes. At the top, where a sweep finds it.
        with self._draft_of(self.local_copy("replacing")) as folder:
            folder.mkdir()
            yield folder

    @contextlib.contextmanager
    def _draft_of(self, path: Path) -> Iterator[Path]:
        """The fault that spoils a draft may also keep it from being removed. Then the next write sees to that."""
        self._remove_strays()
        draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.draft")
        try:
            yield draft
        finally:
            self._strays.add(draft)
            self._remove_strays()

    def _remove_strays(self) -> None:
        for draft in self._strays.copy():
            with contextlib.suppress(OSError):
                _remove(draft)
                self._root.stat()  # Or it is only out of sight.
                self._strays.discard(draft)

    def _adopt(self, draft: Path, name: str) -> None:
        (plain := draft.with_name(f".{uuid.uuid4().hex}")).touch()
        with contextlib.suppress(OSError):  # Azure Files and gcsfuse refuse, and give all files one mode anyway.
            draft.chmod(plain.stat().st_mode)  # A library may have made it as a private temporary file.
        try:
            _put_in_place(draft, self.local_copy(name))
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            self.write(name, chunks_of(draft))

    def exists(self, name: str) -> bool:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):  # Path.exists may hide other errors too.
            return bool((self._root / name).stat())
        return False

    def version_of(self, name: str) -> str:
        about = (self._root / name).stat()
        return f"{about.st_size} {about.st_mtime_ns}"

    def names_in(self, folder: str) -> list[str]:
        try:
            return sorted(path.name for path in (self._root / folder).iterdir())
        except FileNotFoundError:
            return []

    def remove(self, name: str) -> None:
        self._remove_strays()
        _remove(self._root / name)

    def local_copy(self, name: str, *, fetch: bool = True) -> Path:
        path = self._root / name
        if not path.parent.is_dir():
            if self._device is not None:
                self._root.stat()
            path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def publish(self, name: str) -> None:
        for file in files_under(self._root / name):
            _sync(file)

    def check(self) -> None:
        probe = self.local_copy("probe")
        with self._draft_of(probe) as first, self._draft_of(probe) as second:
            first.write_bytes(b"1")
            second.touch()
            with self._refusing_without("append to"), first.open("a+b") as file:
                file.write(b"2")
            with self._refusing_without("rename"):
                first.replace(second)

    def remove_drafts(self) -> None:
        for name in filter(_DRAFT.fullmatch, self.names_in("")):
            self.remove(name)

    def anchor(self) -> None:
        self._device = self._root.stat().st_dev
        self.inspect_mount()

    def inspect_mount(self) -> None:
        with contextlib.suppress(OSError):  # Only Linux has the list.
            number = self._root.stat().st_dev
            device = f"{os.major(number)}:{os.minor(number)}"
            mounts = [line.split() for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines()]
            kinds = [mount[mount.index("-") + 1] for mount in mounts if mount[2] == device]
            self.may_be_stale = any(kind.startswith(_CACHING_FILE_SYSTEMS) for kind in kinds)

    def recreate(self) -> None:
        nearest = next(path for path in (self._root, *self._root.parents) if path.exists())
        if nearest.stat().st_dev != self._device:
            raise OSError(errno.ENODEV, "its volume is not mounted")
        self._root.mkdir(parents=True, exist_ok=True)

    @contextlib.contextmanager
    def _refusing_without(self, ability: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in (*_UNSUPPORTED, errno.EPERM, errno.EXDEV):
                raise
            raise FieldError(
                ("output",),
                f"the mount of {self.location} cannot {ability} a file ({error.strerror}). "
                "If it is a bucket, as under Mountpoint for S3, name the bucket itself: s3://BUCKET/PREFIX.",
            ) from None


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _put_in_place(draft: Path, path: Path) -> None:
    _sync(draft)
    draft.replace(path)
    with contextlib.suppress(OSError):  # Not every file system can sync a folder.
        _sync(path.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)
