"""`Task.export` is called once in a process, with the real folder."""

import contextlib
import errno
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file

from kubetrain.state.disk import DiskStorage
from kubetrain.state.export import begin_export
from tests.support.outages import assert_unharmed, on_warning
from tests.support.tasks import Noisy, assert_same, fit, sigterm_at


class Merging(Noisy):
    def export(self, folder):
        self.net[0].weight.data += 1
        (folder / "new").mkdir()  # It would fail among the leftovers of an earlier export.
        self.after_merge()
        torch.save(self.net[0].weight.data, folder / "merged.pt")

    def after_merge(self):
        pass


def assert_merged_once(output):
    assert_same(torch.load(output / "export/merged.pt"), load_file(output / "model.safetensors")["net.0.weight"] + 1)
    assert_unharmed(output)


def test_an_export_that_meets_a_full_disk_raises_once_there_is_room_and_is_redone_from_the_checkpoint(
    disk, monkeypatch
):
    with monkeypatch.context() as patch, on_warning("Waiting to write export", disk.mend) as waits:
        patch.setattr(Merging, "after_merge", lambda _: disk.fill())
        with pytest.raises((OSError, RuntimeError)):  # torch has an error of its own.
            fit(Merging, output=(output := disk.path / "out"))
    assert (len(waits), (output / "export").exists()) == (1, False)
    assert fit(Merging, output=output).task.seen == []
    assert_merged_once(output)


def test_an_export_that_hides_the_error_of_a_full_disk_is_not_taken_for_whole(disk):
    class Silent(Noisy):
        def export(self, folder):
            disk.fill()
            with contextlib.suppress(OSError):
                (folder / "merged.pt").write_bytes(b"weights")

    with on_warning("Waiting to write", disk.mend), pytest.raises(OSError, match="the export may not be whole"):
        fit(Silent, output=(output := disk.path / "out"))
    assert not (output / "export").exists()


def test_an_export_that_cannot_be_published_at_first_is_not_called_again(tmp_path, monkeypatch):
    publish, errors = DiskStorage.publish, [OSError(errno.EIO, os.strerror(errno.EIO))]

    def publish_or_fail(storage, name):
        if name == "export" and errors:
            raise errors.pop()
        publish(storage, name)

    monkeypatch.setattr(DiskStorage, "publish", publish_or_fail)
    fit(Merging, output=tmp_path)
    assert errors == []
    assert_merged_once(tmp_path)


def test_what_a_killed_export_has_filled_the_disk_with_does_not_block_the_next_start(disk):
    fit(Noisy, output=(output := disk.path / "out"), extensions=[sigterm_at(2)])
    folder = begin_export(DiskStorage(str(output), output), 6)
    disk.fill()
    (disk.path / "ballast").rename(folder / "half")
    fit(Noisy, output=output)
    assert not folder.exists()


def test_a_kill_just_after_the_mark_of_the_end_does_not_cost_the_export(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("kubetrain.session.results.keep_export", lambda _: None)
        fit(Merging, output=tmp_path)
    fit(Merging, output=tmp_path)
    assert_merged_once(tmp_path)


def test_an_export_can_use_the_files_beside_its_folder_and_keeps_links_and_modes(tmp_path):
    class Packing(Noisy):
        def export(self, folder):
            (folder / "empty").mkdir()
            (folder / "latest").symlink_to("empty")
            shutil.copy(folder.parent / "model.safetensors", folder / "copy")
            (folder / "copy").chmod(0o755)
            shutil.make_archive(str(folder), "zip", folder)

    fit(Packing, output=tmp_path)
    folder = tmp_path / "export"
    assert (folder / "copy").read_bytes() == (tmp_path / "model.safetensors").read_bytes()
    assert ((folder / "copy").stat().st_mode & 0o777, (folder / "latest").resolve()) == (0o755, folder / "empty")
    assert ((folder / "empty").is_dir(), (tmp_path / "export.zip").is_file()) == (True, True)


def test_a_failed_export_takes_away_what_it_has_added_and_nothing_else(tmp_path):
    class Failing(Noisy):
        def export(self, folder):
            (folder / "half").touch()
            (folder / "link").symlink_to("notes")
            raise ValueError("mistake")

    (notes := tmp_path / "export/notes").mkdir(parents=True)
    (notes / "README").touch()
    with pytest.raises(ValueError, match="mistake"):
        fit(Failing, output=tmp_path)
    assert sorted((tmp_path / "export").rglob("*")) == [notes, notes / "README"]
