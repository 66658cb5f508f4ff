"""Checkpoints that are damaged, cut off or cannot be written."""

import io
import json
import os
import resource
import shutil
import signal
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

import kubetrain as kt
from kubetrain.cli.main import main
from kubetrain.conformance.ranks import RankFailed, on_ranks
from kubetrain.session import waiting
from tests.support.tasks import Line, Noisy, assert_same, at, files_in, fit, log_of, sigterm_at, status_of, weights_of

EVERY_2 = {"trigger": "2 iterations"}


def folder(output, iteration):
    return Path(output, f"checkpoints/iteration-{iteration:09d}")


def kept(output):
    return sorted(int(path.parent.name[-9:]) for path in Path(output).glob("checkpoints/*/manifest.json"))


def part(output, iteration):
    return next(folder(output, iteration).glob("rank-*"))


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "is truncated": lambda output: os.truncate(part(output, 4), 10),
    "is missing": lambda output: part(output, 4).unlink(),
    "bin does not match its checksum": lambda output: flip_a_bit(part(output, 4)),
    "gz cannot be read": lambda output: flip_a_bit(next(folder(output, 4).glob("index-*"))),
    "gz is missing": lambda output: next(folder(output, 4).glob("index-*")).unlink(),
    "json cannot be read": lambda output: os.truncate(folder(output, 4) / "manifest.json", 20),
    "no manifest": lambda output: (folder(output, 4) / "manifest.json").unlink(),
}


@pytest.mark.parametrize("why", DAMAGE)
def test_a_damaged_checkpoint_is_passed_over_for_the_one_before_and_the_log_says_why(tmp_path, caplog, why):
    fit(Noisy, output=tmp_path, checkpoint=EVERY_2, extensions=[sigterm_at(4)])
    DAMAGE[why](tmp_path)
    resumed = fit(Noisy, output=tmp_path)
    assert (len(resumed.task.seen), why in caplog.text, why in status_of(tmp_path)["warnings"][0]) == (4, True, True)
    assert [row["iteration"] for row in log_of(tmp_path)] == [1, 2, 3, 4, 5, 6]
    assert_same(weights_of(resumed), weights_of(fit(Noisy)))


def test_with_every_checkpoint_damaged_the_run_does_not_start_afresh(tmp_path):
    fit(output=tmp_path, extensions=[sigterm_at(4)])
    DAMAGE["is truncated"](tmp_path)
    before = files_in(tmp_path)
    with pytest.raises(kt.MisconfigurationException, match=r"every checkpoint .* is damaged"):
        fit(output=tmp_path)
    assert files_in(tmp_path) == before


def test_a_newer_format_is_refused_and_not_passed_over(tmp_path):
    fit(output=tmp_path, checkpoint=EVERY_2, extensions=[sigterm_at(4)])
    (folder(tmp_path, 4) / "manifest.json").write_text(json.dumps({"format": 3}))
    with pytest.raises(kt.MisconfigurationException, match=r"format 3.*Upgrade kubetrain"):
        fit(output=tmp_path)


def test_keep_counts_good_checkpoints_and_leaves_other_files_alone(tmp_path):
    (tmp_path / "checkpoints/mine").mkdir(parents=True)
    fit(output=tmp_path, checkpoint=EVERY_2 | {"keep": 2}, extensions=[sigterm_at(4)])
    DAMAGE["is missing"](tmp_path)
    fit(output=tmp_path, checkpoint={"keep": 2}, extensions=[sigterm_at(5)])
    assert kept(tmp_path) == [2, 5]
    fit(output=tmp_path, checkpoint={"keep": 1})
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["iteration-000000006", "mine"]


@pytest.mark.slow
def test_on_a_full_disk_training_goes_on_with_a_warning_and_the_first_checkpoint_stays(tmp_path):
    class Wide(Line):
        def __init__(self):
            super().__init__()
            self.register_buffer("ballast", self.net.weight.new_ones(50_000))

    def train():
        sys.stderr = io.StringIO()  # The limit would also apply to the file that pytest captures into.

        waiting.SECONDS_OUTSIDE_A_JOB = 0.1

        def fill_the_disk(trainer):
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, -1))

        fit(Wide, output=tmp_path, extensions=[sigterm_at(2)])
        checkpoint = {"trigger": "1 iteration", "keep": 1}
        with pytest.raises(OSError, match="File too large"):
            fit(Wide, output=tmp_path, checkpoint=checkpoint, extensions=[kt.make_extension(at(3))(fill_the_disk)])
        return status_of(tmp_path)

    [status] = on_ranks(train, 1)
    assert (status["phase"], status["progress"]["iteration"], kept(tmp_path)) == ("Failed", 6, [2])
    assert "training goes on without it: [Errno 27] File too large" in status["warnings"][0]
    assert list(tmp_path.rglob("*.draft")) == []
    assert len(fit(Wide, output=tmp_path).task.seen) == 4


@pytest.mark.slow
def test_sigkill_during_the_second_save_leaves_the_first(tmp_path, caplog):
    def train():
        replace = Path.replace

        def die_before_the_manifest(draft, target):
            if target == folder(tmp_path, 4) / "manifest.json":
                os.kill(os.getpid(), signal.SIGKILL)
            return replace(draft, target)

        Path.replace = die_before_the_manifest
        fit(Noisy, output=tmp_path, checkpoint=EVERY_2 | {"keep": 1})

    with pytest.raises(RankFailed, match="it died"):
        on_ranks(train, 1)
    resumed = fit(Noisy, output=tmp_path)
    assert (len(resumed.task.seen), "its save was cut off" in caplog.text) == (4, True)
    assert_same(weights_of(resumed), weights_of(fit(Noisy)))


def test_the_command_line_lists_checks_and_exports(tmp_path, capsys):
    states = []
    fit(
        output=tmp_path,
        checkpoint=EVERY_2,
        extensions=[lambda trainer: states.append(weights_of(trainer)), sigterm_at(4)],
    )
    DAMAGE["is truncated"](tmp_path)
    assert main(["checkpoints", str(tmp_path)]) == 0
    assert main(["checkpoints", str(tmp_path), "--check"]) == 1
    second, fourth = capsys.readouterr().out.splitlines()[-2:]
    assert (second.split()[0], second.split()[-1], fourth.endswith("is truncated")) == ("2", "good", True)
    assert main(["checkpoints", str(tmp_path), "--export", str(tmp_path / "out.safetensors")]) == 0
    assert_same(load_file(tmp_path / "out.safetensors"), states[1])
    assert main(["checkpoints", str(tmp_path / "nowhere")]) == 2


@pytest.mark.parametrize("stored", ["format-1", "format-2"])
def test_the_stored_checkpoint_of_each_format_resumes_to_the_model_of_an_unbroken_run(tmp_path, stored):
    """Never regenerate these fixtures: they stand for what users have stored. Two ranks wrote each, under fsdp."""
    shutil.copytree(Path(__file__).parent / stored, tmp_path, dirs_exist_ok=True)
    settings = {"params": {"adam": True, "evaluates": True}, "micro_batch_size": 2}
    resumed = fit(Noisy, output=tmp_path, **settings)
    assert (len(resumed.task.seen), [row["iteration"] for row in log_of(tmp_path)]) == (6, [1, 2, 3, 4, 5, 6])
    assert_same(weights_of(resumed), weights_of(fit(Noisy, **settings)), 1e-5)
