"""The last good checkpoint outlasts a second run, a save that is not whole, and a stale view."""

import errno
import json
import os
import shutil
from dataclasses import asdict

import pytest

from kubetrain.session import waiting
from kubetrain.session.opening import Opening
from kubetrain.state.checkpoints import Checkpoints
from kubetrain.state.disk import DiskStorage
from kubetrain.state.lock import LOCK_FILE, Holder, OutputLock
from kubetrain.state.store import Store
from tests.support.outages import assert_unharmed
from tests.support.tasks import Noisy, fit, sigterm_at

IN_FLIGHT = "checkpoints/iteration-000000004/rank-0-01234567.bin"


@pytest.fixture
def stale(monkeypatch):
    monkeypatch.setattr(DiskStorage, "inspect_mount", lambda storage: setattr(storage, "may_be_stale", True))


def fail_as_full(*_, **__):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def is_cleared_by_a_start_on_a_full_disk(output, monkeypatch, holder):
    storage = DiskStorage(str(output), output)
    storage.write(IN_FLIGHT, [b"weights"])
    if holder:
        storage.write(LOCK_FILE, [json.dumps(asdict(holder)).encode()])
    monkeypatch.setattr(storage, "write", fail_as_full)
    monkeypatch.setattr(waiting, "SECONDS_OUTSIDE_A_JOB", -1)
    lock = OutputLock(storage, Holder(name="ours", job="ours", generation=2))
    with pytest.raises(OSError, match="No space"):
        Opening(Checkpoints(storage), lock, None, lambda: None).take()
    return not storage.exists(IN_FLIGHT)


@pytest.mark.parametrize(
    ("holder", "is_cleared"),
    [
        (None, True),
        (Holder(name="a dead pod of this job", job="ours", generation=1), True),
        (Holder(name="a run that cannot renew", job="another", generation=1), False),
    ],
)
def test_a_start_on_a_full_disk_clears_up_only_after_a_dead_writer(tmp_path, monkeypatch, holder, is_cleared):
    assert is_cleared_by_a_start_on_a_full_disk(tmp_path, monkeypatch, holder) == is_cleared


@pytest.mark.parametrize(("seconds", "is_cleared"), [(10**6, False), (0, True)])
def test_a_start_on_a_full_disk_clears_up_only_once_a_stale_view_has_caught_up(
    tmp_path, monkeypatch, stale, seconds, is_cleared
):
    monkeypatch.setattr(waiting, "STALE_SECONDS", seconds)
    assert is_cleared_by_a_start_on_a_full_disk(tmp_path, monkeypatch, None) == is_cleared


def test_a_save_whose_file_was_deleted_fails_and_the_older_checkpoint_stays(tmp_path, monkeypatch):
    fit(Noisy, output=tmp_path, extensions=[sigterm_at(2)])
    put = Store.put

    def put_and_lose(store, *arguments):
        result = put(store, *arguments)
        if store.folder.endswith("04"):
            shutil.rmtree(tmp_path / store.folder)
        return result

    monkeypatch.setattr(Store, "put", put_and_lose)
    monkeypatch.setattr(waiting, "SECONDS_OUTSIDE_A_JOB", -1)
    with pytest.raises(FileNotFoundError, match="gone missing"):
        fit(Noisy, output=tmp_path, checkpoint={"keep": 1}, extensions=[sigterm_at(4)])
    assert len(fit(Noisy, output=tmp_path).task.seen) == 4
    assert_unharmed(tmp_path)


def test_a_commit_waits_for_a_file_that_a_stale_view_shows_late(tmp_path, monkeypatch, stale, caplog):
    names_in, exists, answers = DiskStorage.names_in, DiskStorage.exists, iter([False, False, True])
    monkeypatch.setattr(DiskStorage, "names_in", lambda *at: [each for each in names_in(*at) if ".bin" not in each])
    monkeypatch.setattr(DiskStorage, "exists", lambda *at: next(answers) if ".bin" in at[1] else exists(*at))
    fit(Noisy, output=tmp_path)
    assert (list(answers), "Waiting to" in caplog.text) == ([], False)


def test_a_manifest_that_a_stale_view_shows_late_is_waited_for(tmp_path, monkeypatch, stale):
    fit(Noisy, output=(output := tmp_path / "out"), extensions=[sigterm_at(4)])
    (manifest := next(output.rglob("manifest.json"))).rename(hidden := tmp_path / "hidden")
    exists, looks = DiskStorage.exists, []

    def show_at_the_third_look(storage, name):
        if name.endswith("manifest.json") and looks.append(name) is None and len(looks) == 3:
            hidden.rename(manifest)
        return exists(storage, name)

    monkeypatch.setattr(DiskStorage, "exists", show_at_the_third_look)
    assert len(fit(Noisy, output=output).task.seen) == 2


def test_a_save_that_fails_on_a_stale_mount_removes_only_its_own_iteration(tmp_path, monkeypatch, stale):
    (tmp_path / IN_FLIGHT).parent.mkdir(parents=True)
    (tmp_path / IN_FLIGHT).touch()
    monkeypatch.setattr(Store, "commit", fail_as_full)
    monkeypatch.setattr(waiting, "SECONDS_OUTSIDE_A_JOB", -1)
    with pytest.raises(OSError, match="No space"):
        fit(Noisy, output=tmp_path)
    assert list(tmp_path.glob("checkpoints/*/*")) == [tmp_path / IN_FLIGHT]
