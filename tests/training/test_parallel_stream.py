"""`ParallelStream`: which samples make each batch, who reads them, and what a resume reads again."""

import json
import os
import random

import pytest
import torch

import kubetrain as kt
from kubetrain.conformance.ranks import on_ranks
from tests.support.tasks import Line, assert_same, fit, log_of, sigterm_at, weights_of

LENGTHS = (9, 12, 3, 10)


class Part:
    """Part p has the numbers from 100 * p on, each with a draw of its own."""

    reads = 0

    def __init__(self, index, count):
        self.first, self.length, self.done = 100 * index, LENGTHS[index % len(LENGTHS)], 0

    def __iter__(self):
        while self.done < self.length:
            self.done, Part.reads = self.done + 1, Part.reads + 1
            yield torch.tensor([self.first + self.done - 1, random.random()])

    def state_dict(self):
        return {"done": torch.tensor(self.done)}

    def load_state_dict(self, state):
        self.done = int(state["done"])


def streaming(open_part=Part, parts=None):
    class Streamed(Line):
        def __init__(self):
            super().__init__()
            self.seen = []

        def train_data(self):
            return kt.ParallelStream(open_part, parts)

        def collate(self, samples):
            return torch.stack([torch.as_tensor(each["x"] if isinstance(each, dict) else each) for each in samples])

        def compute_loss(self, batch):
            self.seen.append(batch[:, 0].int().tolist())
            kt.report(mean=batch[:, 0].mean())
            return (self.net(batch.repeat(1, 2).sin()) - 1).square().mean()

    return Streamed


SETTINGS = {"batch_size": 8, "micro_batch_size": 2}


def test_each_part_fills_its_places_until_it_runs_out_and_the_epoch_ends_with_the_last():
    trainer = fit(streaming(), **SETTINGS, epochs=1)
    by_part = [range(100 * index, 100 * index + length) for index, length in enumerate(LENGTHS)]
    expected = [list(each[start : start + 2]) for start in range(0, 12, 2) for each in by_part if each[start:]]
    assert (trainer.task.seen, trainer.iteration, trainer.progress.samples) == (expected, 6, sum(LENGTHS))


def test_a_run_cannot_change_to_a_parallel_stream_and_a_part_that_is_lacking_is_named(tmp_path):
    class Plain(streaming()):
        def train_data(self):
            return torch.zeros(20, 2)

    fit(Plain, **SETTINGS, output=tmp_path, extensions=[sigterm_at(1)])
    with pytest.raises(kt.MisconfigurationException, match='stream shards was null and is now "parallel"'):
        fit(streaming(), **SETTINGS, output=tmp_path, resume="allowChanges")
    with pytest.raises(kt.MisconfigurationException, match="has no part 2 of 4"):
        fit(streaming(lambda index, count: Part([0, 1][index], count)), **SETTINGS)


def test_with_drop_last_the_epoch_ends_with_the_last_full_batch():
    trainer = fit(streaming(), **SETTINGS, epochs=2, drop_last=True)
    assert (trainer.iteration, trainer.progress.samples) == (2, 16)


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("stop", [2, 6, 8])
def test_a_resume_is_exact_and_reads_nothing_again(tmp_path, stop, workers):
    unbroken = fit(streaming(), **SETTINGS)
    first = fit(streaming(), **SETTINGS, output=tmp_path, extensions=[sigterm_at(stop)], loader_workers=workers)
    Part.reads = 0
    resumed = fit(streaming(), **SETTINGS, output=tmp_path)
    assert_same(weights_of(resumed), weights_of(unbroken))
    assert Part.reads == 2 * sum(LENGTHS) - first.progress.samples


def test_a_run_keeps_its_parts_when_its_micro_batches_change(tmp_path):
    unbroken = fit(streaming(), **SETTINGS)
    first = fit(streaming(), **SETTINGS, output=tmp_path, extensions=[sigterm_at(2)])
    resumed = fit(streaming(), batch_size=8, micro_batch_size=3, output=tmp_path)
    flat = [[each for micro in trainer.task.seen for each in micro] for trainer in (unbroken, first, resumed)]
    assert flat[0] == flat[1] + flat[2]


def test_a_state_that_does_not_lead_to_the_next_sample_costs_a_warning_and_no_sample(tmp_path, caplog):
    class Hasty(Part):
        def load_state_dict(self, state):
            self.done = int(state["done"]) + 1

    fit(streaming(Hasty), **SETTINGS, output=tmp_path, extensions=[sigterm_at(1)])
    assert_same(
        weights_of(fit(streaming(Hasty), **SETTINGS, output=tmp_path)), weights_of(fit(streaming(), **SETTINGS))
    )
    assert "are read again from the epoch's start" in caplog.text


@pytest.mark.parametrize("workers", [0, 1])
def test_what_is_wrong_with_a_part_is_named(workers):
    class Broken(Part):
        def __iter__(self):
            raise KeyError("no such column")

    with pytest.raises(kt.MisconfigurationException, match=r"is a list. It must be an iterable with state_dict\(\)"):
        fit(streaming(lambda index, count: []), loader_workers=workers)
    with pytest.raises(KeyError, match="no such column"):
        fit(streaming(Broken), loader_workers=workers)
    with pytest.raises(kt.MisconfigurationException, match="batchSize: it must be at least 9"):
        fit(streaming(parts=9), loader_workers=workers)


def write_files(folder, count, rows):
    for number in range(count):
        lines = (json.dumps({"x": [float(number * rows + row), 0.5], "more": "x" * 50}) + "\n" for row in range(rows))
        (folder / f"{number:04d}.jsonl").write_text("".join(lines))


def of_files(folder):
    datasets = pytest.importorskip("datasets")
    return datasets.load_dataset("json", data_files=f"{folder}/*.jsonl", split="train", streaming=True)


def _mixed(stream):
    import datasets

    return datasets.interleave_datasets([stream.shard(2, 0), stream.shard(2, 1)], [0.3, 0.7], seed=0)


@pytest.mark.parametrize(
    ("change", "reads_again"),
    [
        (lambda stream: stream.shuffle(seed=1, buffer_size=1).map(lambda row: row), False),
        (_mixed, False),
        (lambda stream: stream.shuffle(seed=1, buffer_size=2), True),
    ],
    ids=["shuffled files", "mixed by weight", "a shuffle buffer"],
)
def test_a_stream_of_datasets_resumes_with_the_same_batches_also_from_loader_workers(
    tmp_path, caplog, change, reads_again
):
    write_files(tmp_path, 8, 5)
    whole = of_files(tmp_path)
    task = streaming(lambda index, count: change(whole.shard(count, index)), parts=2)
    unbroken = fit(task, **SETTINGS).task.seen
    first = fit(task, **SETTINGS, output=tmp_path / "run", extensions=[sigterm_at(2)], loader_workers=2).task.seen
    assert first + fit(task, **SETTINGS, output=tmp_path / "run").task.seen == unbroken
    assert ("are read again" in caplog.text) == reads_again


def test_a_thousand_files_need_a_descriptor_for_each_part(tmp_path):
    write_files(tmp_path, 1000, 1)
    whole, counts = of_files(tmp_path), [len(os.listdir("/proc/self/fd"))]  # noqa: PTH208

    def count(trainer):
        counts.append(len(os.listdir("/proc/self/fd")))  # noqa: PTH208

    fit(streaming(lambda index, count: whole.shard(count, index)), **SETTINGS, iterations=20, extensions=[count])
    assert max(counts) - counts[0] <= 8


def bytes_read():
    with open("/proc/self/io") as file:  # noqa: PTH123
        return int(file.readline().split()[1])


@pytest.mark.slow
def test_four_ranks_each_read_a_quarter_and_three_go_on_with_the_same_batches(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # In a checkout, rank 0 would read that too, for run.json.
    write_files(tmp_path, 16, 1000)
    size = sum(each.stat().st_size for each in tmp_path.glob("*.jsonl"))
    settings = {"batch_size": 1000, "micro_batch_size": 250, "output": tmp_path / "run"}

    def train(**more):
        whole = of_files(tmp_path)
        task = streaming(lambda index, count: whole.shard(count, index))
        warm_up = {"output": tmp_path / f"warm-up-{'-'.join(more)}", "iterations": 1}
        fit(task, **settings | warm_up)  # All that is to be imported is read here.
        before, trainer = bytes_read(), fit(task, **settings | more)
        return bytes_read() - before, weights_of(trainer)

    on_four = on_ranks(lambda: train(extensions=[sigterm_at(17)], output=tmp_path / "run"), 4)
    assert max(read for read, _ in on_four) <= 0.3 * size + size / 16  # And a file of the next epoch.
    on_three = on_ranks(lambda: train(strategy="fsdp"), 3)
    alone = train(output=tmp_path / "alone")[1]
    assert_same(on_three[0][1], alone, 1e-3)
    found, expected = ([line["mean"] for line in log_of(tmp_path / name)] for name in ("run", "alone"))
    assert (len(found), found) == (32, expected)


@pytest.mark.slow
def test_parts_that_run_out_leave_ranks_idle_and_one_that_differs_between_its_readers_is_refused():
    class Unseeded(Part):
        def __iter__(self):
            return (each + os.getpid() for each in super().__iter__())

    def train():
        with pytest.raises(kt.MisconfigurationException, match="gives other samples on each rank that reads it"):
            fit(streaming(Unseeded, parts=1), **SETTINGS)
        return [weights_of(fit(streaming(), **SETTINGS, strategy=each)) for each in ("ddp", "fsdp")]

    for found in on_ranks(train, 3)[0]:
        assert_same(found, weights_of(fit(streaming(), **SETTINGS)), 1e-6)
