"""Real mounts that fail: a small tmpfs that is filled or made read-only, and FUSE for the errors of a network."""

import contextlib
import os
import subprocess
import tempfile
from pathlib import Path

from tests.support.processes import until


class CannotMount(Exception):
    pass


def _run(*words):
    try:
        done = subprocess.run(list(map(str, words)), capture_output=True, text=True)
    except OSError as error:
        raise CannotMount(str(error)) from None
    if done.returncode:
        raise CannotMount(done.stderr.strip())


class SmallDisk:
    def __init__(self, path):
        self.path = path

    def fill(self, leaving=0):
        with contextlib.suppress(OSError), (self.path / "ballast").open("ab", buffering=0) as ballast:
            while True:
                ballast.write(bytes(2**20))
        os.truncate(self.path / "ballast", (self.path / "ballast").stat().st_size - leaving)

    def freeze(self):
        """The kernel refuses while a file is open for writing."""
        until(lambda: not subprocess.run(["mount", "-o", "remount,ro", self.path], capture_output=True).returncode)

    def mend(self):
        _run("mount", "-o", "remount,rw", self.path)
        (self.path / "ballast").unlink(missing_ok=True)


@contextlib.contextmanager
def small_disk(path, size="4m"):
    path.mkdir()
    _run("mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", path)
    try:
        yield SmallDisk(path)
    finally:
        _run("umount", "--lazy", path)


class FaultyMount:
    def __init__(self, path, faults):
        self.path, self._faults = path, faults

    def fail(self, number, operations="*", paths="*"):
        self._set(f"{number} {operations} {paths}\n")

    def mend(self):
        self._set("")

    def _set(self, text):
        (draft := self._faults.with_suffix(".draft")).write_text(text)
        draft.replace(self._faults)


@contextlib.contextmanager
def _served(path, *words):
    path.mkdir()
    try:
        server = subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    except OSError as error:
        raise CannotMount(str(error)) from None
    try:
        until(lambda: path.is_mount() or server.poll() is not None)
        if not path.is_mount():
            raise CannotMount(f"this failed: {' '.join(map(str, words))}")
        try:
            yield
        finally:
            _run("umount", "--lazy", "--no-canonicalize", path)
    finally:
        server.kill()
        server.wait()


@contextlib.contextmanager
def faulty_mount(backing, path):
    with tempfile.TemporaryDirectory() as folder:
        (faults := Path(folder, "faults")).touch()
        with _served(path, "/usr/bin/python3", Path(__file__).with_name("faulty_fs.py"), backing, path, faults):
            yield FaultyMount(path, faults)


def without_chmod(backing, path):
    return _served(path, "bindfs", "-f", "--chmod-deny", backing, path)
