"""Storage in an object store, through fsspec. Credentials and the endpoint come from the store's usual variables."""

import contextlib
import re
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

import fsspec

from kubetrain.state import multipart
from kubetrain.state.storage import Bytes, Storage, files_under


class ObjectStore(Storage):
    def __init__(self, location: str) -> None:
        super().__init__(location)
        scheme, _, self._root = self.location.partition("://")
        self._is_s3 = scheme == "s3"
        # Other processes write here too, so no listing may be remembered.
        self._files = fsspec.filesystem(scheme, use_listings_cache=False, skip_instance_cache=True)
        self._copies = tempfile.TemporaryDirectory(prefix="kubetrain-", dir=self.copies_folder)

    def read(self, name: str, start: int = 0, size: int | None = None) -> bytes:
        with self._at(name) as path:
            span = {} if size is None and not start else {"start": start, "end": size and start + size}
            try:
                data: bytes = self._files.cat_file(path, **span)
            except OSError:
                if span and self._files.size(path) <= start:
                    return b""  # As a disk answers for a file that was cut short.
                raise
            return data

    def write(self, name: str, chunks: Iterable[Bytes], *, must_be_new: bool = False, size: int | None = None) -> None:
        with self._at(name) as path:
            if must_be_new:
                try:
                    self._files.pipe_file(path, b"".join(chunks), mode="create")
                except OSError as error:
                    if self.exists(name):  # Stores word a failed precondition in many ways.
                        raise FileExistsError(path) from error
                    raise
                return
            parts = multipart.parts_of(chunks, size)
            if len(first := list(islice(parts, 2))) == 1:
                self._files.pipe_file(path, first[0])
            elif self._is_s3:
                multipart.upload(self._files, path, chain(first, parts))
            else:
                self._stream(path, chain(first, parts), multipart.part_bytes(0, size))

    def _stream(self, path: str, parts: Iterable[bytes], block_bytes: int) -> None:
        file = self._files.open(path, "wb", block_size=block_bytes, autocommit=False)
        try:
            for part in parts:
                file.write(part)
            file.close()
            file.commit()
        except BaseException:
            with contextlib.suppress(Exception):
                file.discard()
            file.closed = True
            raise

    def exists(self, name: str) -> bool:
        with contextlib.suppress(FileNotFoundError), self._at(name) as path:
            return bool(self._files.info(path))
        return False

    def version_of(self, name: str) -> str:
        with self._at(name) as path:
            return str(self._files.checksum(path))

    def names_in(self, folder: str) -> list[str]:
        with contextlib.suppress(FileNotFoundError), self._at(folder) as path:
            # From the objects, as some stores go on listing a folder that has become empty.
            prefix = path.rstrip("/") + "/"
            return sorted({file.removeprefix(prefix).partition("/")[0] for file in self._files.find(path)} - {""})
        return []

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError), self._at(name) as path:
            # One by one: fsspec's rm would read brackets and stars in the user's prefix as a pattern.
            for file in self._files.find(path):
                self._files.rm_file(file)

    def local_copy(self, name: str, *, fetch: bool = True) -> Path:
        copy = Path(self._copies.name, name)
        copy.parent.mkdir(parents=True, exist_ok=True)
        if fetch and not copy.exists() and self.exists(name):
            with self._at(name) as path:
                # A download that is cut off must not pass for the file at the next try.
                self._files.get_file(path, str(draft := copy.with_name(f".{copy.name}.draft")))
                draft.replace(copy)
        return copy

    def publish(self, name: str) -> None:
        for file in files_under(Path(self._copies.name, name)):
            self._adopt(file, file.relative_to(self._copies.name).as_posix())

    def check(self) -> None:
        self.write(name := f".probe-{uuid.uuid4().hex[:8]}", [b""])
        with self._at(name) as path:
            self._files.rm_file(path)

    def remove_drafts(self) -> None:
        if self._is_s3:
            with contextlib.suppress(PermissionError), self._at(""):  # It takes a permission that a run does not need.
                multipart.abort_unfinished(self._files, self._root)

    @contextlib.contextmanager
    def _at(self, name: str) -> Iterator[str]:
        try:
            yield f"{self._root}/{name}"
        except OSError:
            raise
        except Exception as error:  # Each store's client has errors of its own.
            kind = PermissionError if "Credentials" in type(error).__name__ else ConnectionError
            # Without the object's URL, which would make each try a new warning.
            said = re.sub(r"(https?://[^/\s]+)/[^\s\"']*", r"\1", str(error))
            raise kind(f"{self.location}: {type(error).__name__}: {said}") from error
