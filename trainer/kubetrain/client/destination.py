"""Writes downloaded files. Their names come from a pod or a bucket, so none is trusted."""

import re
import tarfile
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO

from kubetrain.state.disk import DiskStorage
from kubetrain.state.storage import chunks_of

_CHUNK_BYTES = 2**20
_WRITERS_OWN = re.compile(r"\.claim\.json|\..*\.draft")  # A running job's lock, and its half-written files.


class Destination:
    def __init__(self, root: Path, say: Callable[[str], None], advance: Callable[[int], object] | None = None) -> None:
        """`advance` hears the size of each piece that has come."""
        self.folder, self._say, self._advance = root, say, advance
        self._root = root.resolve()
        self._disk = DiskStorage(str(root), self._root)
        self._written: set[str] = set()
        self._drafts: dict[str, Path] = {}
        self._originals: dict[str, str] = {}  # Of hard links.
        self.size = 0

    @property
    def count(self) -> int:
        return len(self._written)

    def write(self, name: str, chunks: Iterable[bytes]) -> None:
        """The file appears whole or not at all, with no mode or owner from the other side."""
        if self._admits(name):
            self._disk.write(str(PurePosixPath(name)), self._counted(chunks))
            self._written.add(str(PurePosixPath(name)))

    def _admits(self, name: str) -> bool:
        path = PurePosixPath(name)
        if any(map(_WRITERS_OWN.fullmatch, path.parts)):
            return False
        if path.is_absolute() or ".." in path.parts or not path.parts or re.search(r"[\x00-\x1f\x7f\\]", name):
            self.pass_over(name, "its name is not safe")
        elif ".git" in (part.lower() for part in path.parts):
            self.pass_over(name, "git would run what it finds there")
        elif not (self._root / path).parent.resolve().is_relative_to(self._root):
            self.pass_over(name, "a link here would lead it out of the folder")
        else:
            return True
        return False

    def unpack(self, stream: IO[bytes]) -> None:
        """Into drafts, until `keep`: only at its end does tar say which files have changed under it."""
        with tarfile.open(fileobj=stream, mode="r|", bufsize=_CHUNK_BYTES) as archive:
            for entry in archive:
                if entry.isfile() and (file := archive.extractfile(entry)):
                    self._draft(entry.name, iter(partial(file.read, _CHUNK_BYTES), b""))
                elif entry.islnk() and (first := str(PurePosixPath(entry.linkname))) in self._drafts:
                    self._draft(entry.name, chunks_of(self._drafts[first]))
                    self._originals[str(PurePosixPath(entry.name))] = first
                elif not entry.isdir():
                    why = f"it is a link to {entry.linkname!r}" if entry.linkname else "not a file"
                    self.pass_over(entry.name, why)

    def _draft(self, name: str, chunks: Iterable[bytes]) -> None:
        if self._admits(name) and (path := str(PurePosixPath(name))) not in self._drafts:
            draft = PurePosixPath(name).with_name(f".{uuid.uuid4().hex}.draft")
            self._disk.write(str(draft), self._counted(chunks))
            self._drafts[path] = self._root / draft

    def keep(self, *, but: Collection[str] = ()) -> list[str]:
        """Put what was unpacked in place. Returns the files that were held back."""
        held = [name for name in self._drafts if name in but or self._originals.get(name) in but]
        for name in self._drafts.keys() - held:
            self._drafts[name].replace(self._root / name)
            self._written.add(name)
        return held

    def pass_over(self, name: str, why: str) -> None:
        self._say(f"Left out {name!r}: {why}.")

    def _counted(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        for chunk in chunks:
            self.size += len(chunk)
            if self._advance:
                self._advance(len(chunk))
            yield chunk

    def close(self) -> None:
        for draft in self._drafts.values():
            draft.unlink(missing_ok=True)
