"""What a failed save, export or start leaves behind."""

import os
import signal

import pytest

from kubetrain.conformance.ranks import RankFailed, on_ranks
from kubetrain.state import lock, tensor_files
from kubetrain.state.storage import open_storage
from tests.support.outages import after, assert_unharmed, leftovers, on_warning
from tests.support.processes import until
from tests.support.tasks import Line, Noisy, files_in, fit, sigterm_at


@pytest.mark.slow
def test_the_files_of_a_save_that_fails_after_one_rank_has_written_are_removed(disk):
    class Wide(Line):
        def __init__(self):
            super().__init__()
            for name in "ab":
                self.register_parameter(name, type(self.net.weight)(self.net.weight.new_ones(100_000), False))

    def train():
        def fill():
            if os.environ["RANK"] == "0":
                disk.fill(leaving=600_000)  # Room for one rank's file, and not for both.

        def look():
            if os.environ["RANK"] == "0":
                until(lambda: failed_saves)
                left.extend(leftovers(disk.path / "out/checkpoints") + list(disk.path.glob("out/checkpoints/*")))
                disk.mend()

        left = []
        with on_warning("could not be saved", lambda: None) as failed_saves:
            extensions = [after(1, fill), after(3, look)]
            fit(Wide, output=disk.path / "out", checkpoint={"trigger": "2 iterations"}, extensions=extensions)
        return left

    assert on_ranks(train, 2)[0] == []


def test_what_a_killed_save_has_filled_the_disk_with_does_not_block_the_next_start(disk):
    fit(Noisy, output=(output := disk.path / "out"), extensions=[sigterm_at(2)])
    disk.fill()
    (cut_off := output / "checkpoints/iteration-000000004").mkdir()
    (disk.path / "ballast").rename(cut_off / "rank-0-01234567.bin")
    assert len(fit(Noisy, output=output).task.seen) == 4
    assert_unharmed(output)


@pytest.mark.slow
@pytest.mark.parametrize("killed_in", ["the model file", "the task's export"])
def test_nothing_stays_of_an_export_that_was_killed(tmp_path, killed_in):
    def die(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    class Dying(Noisy):
        def export(self, folder):
            if "RANK" in os.environ:
                (folder / ".tmp-of-a-library").write_text("half")
                die()

    def train():
        if killed_in == "the model file":
            tensor_files.bytes_of = die
        os.environ["RANK"] = "0"
        fit(Dying, output=tmp_path)

    with pytest.raises(RankFailed, match="it died"):
        on_ranks(train, 1)
    assert list(tmp_path.rglob(".model.safetensors.*" if killed_in == "the model file" else ".tmp-of-a-library"))
    fit(Dying, output=tmp_path)
    assert_unharmed(tmp_path)


def test_a_draft_that_an_outage_kept_from_being_removed_goes_with_the_next_write(disk):
    storage = open_storage(str(disk.path))

    def write_half():
        with storage.replacing("model") as draft:
            draft.write_text("half")
            disk.freeze()

    with pytest.raises(OSError, match="Read-only"):
        write_half()
    assert leftovers(disk.path)
    disk.mend()
    storage.write("other", [b""])
    assert storage.names_in("") == ["other"]


def test_an_empty_lock_is_not_waited_for_as_a_holder_is(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "EXPIRY_SECONDS", 10**6)
    (tmp_path / ".claim.json").touch()
    assert fit(output=tmp_path).state == "FINISHED"


@pytest.mark.parametrize("ending", [[], [lambda trainer: trainer.iteration == 4 and trainer.stop()]])
def test_after_an_export_that_failed_only_the_export_is_done_again(tmp_path, ending):
    class Exporting(Noisy):
        def export(self, folder):
            (folder / "half").touch()
            (folder / "vocabulary").write_text((tmp_path / "vocabulary").read_text())

    with pytest.raises(FileNotFoundError, match="vocabulary"):  # The user's mistake is not waited out.
        fit(Exporting, output=(output := tmp_path / "out"), extensions=ending)
    assert ((output / "export").exists(), leftovers(output)) == (False, [])
    before = files_in(output / "checkpoints")
    (tmp_path / "vocabulary").write_text("words")
    assert fit(Exporting, output=output, extensions=ending).task.seen == []
    assert {path: each for path, each in files_in(output / "checkpoints").items() if path.name != "FINISHED"} == before
    assert (output / "export/vocabulary").read_text() == "words"
