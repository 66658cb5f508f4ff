"""The output fails for a while, on real mounts."""

import errno
import os
import threading

import pytest
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import kubetrain as kt
from kubetrain.conformance.ranks import on_ranks
from kubetrain.session import output as output_module
from kubetrain.session import saving, waiting
from kubetrain.state.appending import GrowingFile
from kubetrain.state.disk import DiskStorage
from kubetrain.state.lock import LockLost
from kubetrain.state.storage import open_storage
from tests.support.disks import without_chmod
from tests.support.outages import after, assert_unharmed, leftovers, on_warning
from tests.support.processes import until
from tests.support.tasks import Line, Noisy, assert_same, fit, log_of, sigterm_at, status_of

EVERY_2 = {"trigger": "2 iterations", "keep": 1}
FAULTS = {
    "No space left": lambda disk, mount: disk.fill(),
    "Read-only": lambda disk, mount: disk.freeze(),
    "Stale file handle": lambda disk, mount: mount.fail(errno.ESTALE),
    "Input/output error": lambda disk, mount: mount.fail(errno.EIO),
    "has vanished": lambda disk, mount: mount.fail(errno.ENOENT),
}


class Outage:
    def __init__(self, words, disk, mount):
        self.words, self.output = words, mount.path / "out"
        self.begin = lambda: FAULTS[words](disk, mount)
        self.end = lambda: (mount.mend(), disk.mend())


@pytest.fixture(params=FAULTS)
def outage(request, disk, mount):
    return Outage(request.param, disk, mount)


class Exporting(Noisy):
    def export(self, folder):
        (folder / "deep").mkdir()
        (folder / "deep/note").write_text("here")


def test_the_mount_has_no_fault_of_its_own_for_a_file_that_is_replaced_while_open(mount):
    """The lock's renewal does that to whoever reads the lock."""
    (mount.path / "file").write_text("old")
    (mount.path / "draft").write_text("new")
    with (mount.path / "file").open():
        (mount.path / "draft").replace(mount.path / "file")
    assert (mount.path / "file").read_text() == "new"


def test_an_outage_in_mid_run_costs_a_warning_and_the_log_is_whole_afterwards(outage):
    def end_once_a_save_has_failed():
        until(lambda: failed_saves)
        outage.end()

    extensions = [after(1, outage.begin), after(3, end_once_a_save_has_failed), kt.TensorBoard()]
    with on_warning("A checkpoint could not be saved", lambda: None) as failed_saves:
        fit(Noisy, output=outage.output, checkpoint=EVERY_2, extensions=extensions)
    assert_unharmed(outage.output)
    status = status_of(outage.output)
    assert (status["phase"], failed_saves[0] in status["warnings"]) == ("Succeeded", True)
    events = EventAccumulator(str(outage.output / "tensorboard")).Reload()
    assert [each.step for each in events.Scalars("loss")] == [1, 2, 3, 4, 5, 6]


def test_an_outage_at_the_end_is_waited_out(outage):
    with on_warning("Waiting to save a checkpoint", outage.end) as waits:
        fit(Noisy, output=outage.output, extensions=[after(6, outage.begin)])
    assert_unharmed(outage.output)
    assert (len(waits), status_of(outage.output)["phase"]) == (1, "Succeeded")


@pytest.mark.parametrize("outage", list(FAULTS)[:4], indirect=True)
def test_an_outage_at_the_start_is_waited_out_and_not_taken_for_a_bad_setting(outage):
    fit(Noisy, output=outage.output, extensions=[sigterm_at(2)])
    outage.begin()
    with on_warning("Waiting to open", outage.end) as waits:
        assert len(fit(Noisy, output=outage.output).task.seen) == 4
    assert outage.words in waits[0]
    assert_unharmed(outage.output)


@pytest.mark.parametrize(
    ("number", "operations", "paths"),
    [
        (errno.EIO, "readdir", "*/checkpoints"),
        (errno.ESTALE, "getattr", "*/manifest.json"),
        (errno.EIO, "read", "*/index-*"),
        (errno.EIO, "read", "*.bin"),
        (errno.EIO, "read", "*/log.jsonl"),
        (errno.EIO, "*", "*/FINISHED"),
        (errno.EIO, "*", "*/model.safetensors"),
        (errno.ENOSPC, "write", "*/.model.safetensors.*.draft"),
        (errno.EIO, "fsync", "*/note"),
        (errno.EIO, "write", "*/log.jsonl"),
        (errno.EIO, "write", "*status.json*"),
    ],
)
def test_a_fault_in_any_one_file_is_waited_out_and_is_no_damage(mount, caplog, number, operations, paths):
    fit(Exporting, output=(output := mount.path / "out"), extensions=[sigterm_at(4)])
    mount.fail(number, operations, paths)
    with on_warning("Waiting to", mount.mend) as waits:
        assert len(fit(Exporting, output=output).task.seen) == 2
    assert (os.strerror(number) in waits[0], "Passing over" in caplog.text) == (True, False)
    assert ((output / "export/deep/note").read_text(), status_of(output)["phase"]) == ("here", "Succeeded")
    assert_unharmed(output)


def test_a_file_that_a_stale_view_lacks_is_not_taken_for_damage(mount, monkeypatch):
    fit(Noisy, output=(output := mount.path / "out"), extensions=[sigterm_at(4)])
    read, misses = DiskStorage.read, []

    def read_and_count(storage, name, *span):
        if name.endswith(".bin") and misses.append(name) is None and len(misses) == 5:
            mount.mend()
        return read(storage, name, *span)

    monkeypatch.setattr(DiskStorage, "read", read_and_count)
    mount.fail(errno.ENOENT, paths="*.bin")
    assert len(fit(Noisy, output=output).task.seen) == 2


@pytest.mark.slow
def test_one_rank_of_two_waits_out_a_stale_view_and_errors_of_its_own(disk, mount):
    """Only rank 1 goes through the mount."""

    def train():
        rank = int(os.environ["RANK"])
        os.chdir(mount.path if rank else disk.path)
        fit(Noisy, output="out", extensions=[sigterm_at(2)])
        if rank:
            mount.fail(errno.ENOENT, paths="*/.claim.json")
            threading.Timer(0.5, mount.fail, [errno.ESTALE, "create"]).start()
        steps = {"open": lambda: mount.fail(errno.EIO, "read", "*.bin"), "read": mount.mend}
        with on_warning("Waiting to open", steps["open"]), on_warning("Waiting to read", steps["read"]) as waits:
            return len(fit(Noisy, output="out").task.seen), len(waits)

    assert on_ranks(train, 2) == [(4, 1), (4, 0)]


def test_the_best_weights_are_waited_for_and_a_plot_or_a_trace_is_not(disk, caplog):
    settings = {"params": {"evaluates": True}, "epochs": 1}
    fit(Noisy, output=disk.path / "unbroken", extensions=[kt.KeepBest()], **settings)
    extensions = [after(1, disk.freeze), kt.Profiler(start=1, iterations=1), kt.KeepBest()]
    with on_warning("Waiting to write best.safetensors", disk.mend) as waits:
        fit(Noisy, output=disk.path / "out", extensions=extensions, **settings)
    assert (len(waits), "profile/rank-0.json is lost" in caplog.text) == (1, True)
    assert_same(*(load_file(disk.path / name / "best.safetensors") for name in ("out", "unbroken")))


@pytest.mark.slow
def test_a_plot_that_cannot_be_written_costs_a_warning(mount):
    mount.fail(errno.ENOSPC, "write", "*/curves.png")
    fit(output=mount.path, extensions=[kt.Plot(["loss"])])
    status = status_of(mount.path)
    assert (status["phase"], "curves.png is not up to date" in status["warnings"][0]) == ("Succeeded", True)


def test_a_write_that_a_full_disk_cuts_short_leaves_no_torn_line(disk):
    file, lines = GrowingFile(open_storage(str(disk.path)), "log", pytest.fail), [b"a\n", b"b" * 50_000 + b"\n", b"c\n"]
    file.unwritten.append(lines[0])
    file.flush()
    disk.fill(leaving=20_000)
    file.unwritten.append(lines[1])
    with pytest.raises(OSError, match="No space"):
        file.flush()
    assert (disk.path / "log").stat().st_size > 2
    disk.mend()
    file.unwritten.append(lines[2])
    file.flush()
    assert (disk.path / "log").read_bytes() == b"".join(lines)


def test_training_does_not_wait_for_a_log_that_hangs_and_warns_of_a_slow_save(tmp_path, monkeypatch, caplog):
    flush, is_stuck, is_free = GrowingFile.flush, threading.Event(), threading.Event()
    monkeypatch.setattr(GrowingFile, "flush", lambda file: (is_stuck.set(), is_free.wait(), flush(file)))
    monkeypatch.setattr(saving, "_SLOW_SECONDS", 0)
    monkeypatch.setattr("kubetrain.extensions.log._FLUSH_SECONDS", 0)
    extensions = [after(3, is_stuck.wait), after(6, is_free.set)]
    fit(Noisy, output=tmp_path, extensions=extensions)
    assert "is slow" in caplog.text
    assert_unharmed(tmp_path)


def test_a_wait_ends_in_the_storages_own_error(disk, monkeypatch):
    monkeypatch.setattr(waiting, "SECONDS_OUTSIDE_A_JOB", 0.1)
    disk.fill()
    with pytest.raises(OSError, match="No space left"):
        fit(output=disk.path / "out")
    assert list((disk.path / "out").iterdir()) == []  # An empty lock would hold up the next start.


def test_a_volume_that_has_always_been_read_only_is_refused_at_once(disk):
    disk.freeze()
    with pytest.raises(kt.MisconfigurationException, match=r"cannot write to .*Read-only"):
        fit(output=disk.path / "out")


def test_a_run_finishes_on_a_fuse_mount_that_refuses_chmod(tmp_path, mounted):
    (tmp_path / "backing").mkdir()
    mounted(without_chmod(tmp_path / "backing", tmp_path / "mount"))
    fit(Exporting, output=(output := tmp_path / "mount/out"), checkpoint=EVERY_2, extensions=[sigterm_at(3)])
    with pytest.raises(PermissionError):
        (output / "log.jsonl").chmod(0o600)
    assert len(fit(Exporting, output=output).task.seen) == 3
    assert_unharmed(output)


@pytest.mark.parametrize(("ability", "operations"), [("rename", "rename"), ("append to", "open")])
def test_a_mount_with_no_rename_or_append_is_refused_at_the_start_pointing_to_s3(mount, ability, operations):
    mount.fail(errno.ENOSYS if ability == "rename" else errno.EPERM, operations)
    task = Line()
    with pytest.raises(kt.MisconfigurationException, match=f"cannot {ability} a file.*s3://"):
        fit(task, output=mount.path)
    assert (task.seen, list(mount.path.iterdir())) == ([], [])


def test_an_output_that_is_moved_away_for_a_moment_is_not_made_anew(tmp_path):
    output, away = tmp_path / "out", tmp_path / "away"
    with on_warning("Waiting to save", lambda: output.exists() or away.rename(output)):
        fit(Noisy, output=output, checkpoint=EVERY_2, extensions=[after(1, lambda: output.rename(away))])
    assert not away.exists()
    assert_unharmed(output)


def test_an_output_that_is_deleted_in_mid_run_is_said_to_be_and_the_run_is_saved_anew(tmp_path, monkeypatch):
    monkeypatch.setattr(output_module, "ABSENCE_SECONDS", 0.1)

    def delete():
        output.rename(tmp_path / "trash")
        until(lambda: losses)

    with on_warning("was deleted in mid-run", lambda: None) as losses:
        trainer = fit(Noisy, output=(output := tmp_path / "out"), extensions=[after(3, delete)])
    assert (trainer.state, losses[0] in status_of(output)["warnings"], leftovers(output)) == ("FINISHED", True, [])
    assert len(list(output.glob("checkpoints/*"))) == 2  # One at once, and one at the end.


def test_a_resume_says_which_lines_a_deleted_log_has_lost(tmp_path):
    fit(output=tmp_path, checkpoint={"trigger": "4 iterations"})
    (tmp_path / "log.jsonl").unlink()
    fit(output=tmp_path, epochs=3)
    assert status_of(tmp_path)["warnings"] == ["log.jsonl has lost the lines of iterations 1 to 5."]
    assert [row["iteration"] for row in log_of(tmp_path)] == [6, 7, 8, 9]


def test_a_lock_that_is_gone_is_not_taken_again_over_checkpoints_that_may_be_anothers(tmp_path, monkeypatch):
    monkeypatch.setattr(output_module, "ABSENCE_SECONDS", 0.1)
    monkeypatch.setattr("kubetrain.state.lock.RENEWAL_SECONDS", 600)
    fit(output=tmp_path, extensions=[sigterm_at(2)])
    with pytest.raises(LockLost, match=r"lock of .* was deleted"):
        fit(output=tmp_path, extensions=[after(3, (tmp_path / ".claim.json").unlink)])
    assert [path.parent.name for path in tmp_path.rglob("manifest.json")] == ["iteration-000000002"]
    assert leftovers(tmp_path) == []
