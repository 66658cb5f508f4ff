import contextlib

import pytest

from kubetrain.session import output, waiting
from kubetrain.state import lock
from tests.support.disks import CannotMount, faulty_mount, small_disk


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(output, "_WRITE_SECONDS", 0.02)
    monkeypatch.setattr(waiting, "_LONGEST_PAUSE", 0.05)
    monkeypatch.setattr(lock, "RENEWAL_SECONDS", 0.1)


@pytest.fixture
def mounted():
    """Enters a mount's context for the rest of the test."""
    with contextlib.ExitStack() as stack:

        def enter(context):
            try:
                return stack.enter_context(context)
            except CannotMount as error:
                pytest.skip(f"needs root, /dev/fuse, bindfs and python3-fusepy: {error}")

        yield enter


@pytest.fixture
def disk(tmp_path, mounted):
    return mounted(small_disk(tmp_path / "disk"))


@pytest.fixture
def mount(tmp_path, disk, mounted):
    """In front of `disk`."""
    return mounted(faulty_mount(disk.path, tmp_path / "mount"))
