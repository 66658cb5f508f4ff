"""The paths that make data cheap: each gives what the slow way would."""

import multiprocessing
import os

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import Dataset, Subset, TensorDataset, default_collate

import kubetrain as kt
from kubetrain.data.batches import can_gather, gather
from kubetrain.data.order import MOST_HELD, IndexOrder, Permutation, Position
from tests.support.tasks import Line, assert_same, fit, points


@settings(derandomize=True, max_examples=15, deadline=None, database=None)
@given(st.integers(MOST_HELD + 1, 5 * MOST_HELD) | st.sampled_from([2**17, 2**17 + 1]), st.integers(0, 2**63 - 1))
def test_a_long_shuffle_has_every_index_once(size, seed):
    assert_same(Permutation(size, seed).between(0, size).sort().values, torch.arange(size))


def test_a_long_shuffle_is_the_one_that_stored_runs_were_made_with():
    assert Permutation(10**6, 1).between(0, 4).tolist() == [967021, 656399, 886450, 346610]
    assert Permutation(10**12, 1).between(10**12 - 2, 10**12).tolist() == [710377792143, 418724292407]


@pytest.mark.parametrize("size", [100_000, 2**18])
def test_a_long_shuffle_shows_no_pattern(size):
    order, other = (Permutation(size, seed).between(0, size) for seed in (0, 1))
    for before, after in ((torch.arange(size), order), (order[:-1], order[1:]), (other, order)):
        for first, second in ((before * 16 // size, after * 16 // size), (before % 16, after % 16)):
            counts = torch.bincount(first * 16 + second, minlength=256).double()
            # Chi-squared, with 225 degrees of freedom: chance passes 320 once in 30,000 times.
            assert ((counts - counts.mean()) ** 2 / counts.mean()).sum() < 320


@pytest.mark.parametrize("shuffle", [True, False])
def test_a_long_epoch_goes_on_from_any_place_at_any_batch_size(shuffle):
    def rest(offset, batch_size):
        draws = list(IndexOrder(70_001, 0, shuffle).epoch_from(Position(0, 0, offset), batch_size))
        assert [draw.end.epoch for draw in draws] == [0] * (len(draws) - 1) + [1]
        assert {draw.size for draw in draws[:-1]} == {batch_size}
        return torch.cat([draw.items for draw in draws])

    whole = rest(0, 100)
    assert_same(whole.sort().values, torch.arange(70_001))
    assert_same(rest(12_345, 9_000), whole[12_345:])


def test_a_trillion_samples_train_at_once():
    class Endless(Dataset):
        def __len__(self):
            return 10**12

        def __getitem__(self, index):
            return torch.ones(4), torch.ones(1), index

    task = Line()
    task.train_data = Endless
    seen = [index for batch in fit(task, iterations=3).task.seen for index in batch]
    assert (len(set(seen)), min(seen) > 10**6) == (24, True)


@pytest.mark.parametrize(
    "data",
    [
        points(9),
        points(9).tensors[0],
        Subset(points(9), [8, -1, -9, 3]),
        Subset(points(9), range(2, 8)),
        Subset(Subset(points(9), torch.tensor([5, 4, -1, 0, 2], dtype=torch.int32)), [4, 2, 0, -2]),
    ],
)
def test_one_index_operation_gives_what_collating_the_samples_does(data):
    assert can_gather(data)
    assert_same(gather(data, torch.tensor([3, 0, 2, 2])), default_collate([data[index] for index in (3, 0, 2, 2)]))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_subclass_is_asked_for_each_sample_even_inside_a_subset(workers):
    class Shifted(TensorDataset):
        def __getitem__(self, index):
            return super().__getitem__(index + 1)

    task = Line()
    task.train_data = lambda: Subset(Shifted(*points(9).tensors), [0, 5])
    assert fit(task, epochs=1, shuffle=False, loader_workers=workers).task.seen == [[1, 6]]


def test_a_subset_whose_indices_are_rows_is_asked_for_each_sample():
    assert not can_gather(Subset(points(9), torch.tensor([[1], [2]])))
    assert not can_gather(Subset(points(9), [[1, 2], [3, 4]]))


class Signed(TensorDataset):
    def __getitem__(self, index):
        return *super().__getitem__(index), os.getpid()


class Loaders(Line):
    """Notes which processes have loaded its samples."""

    def __init__(self):
        super().__init__()
        self.loaders = {True: set(), False: set()}

    def train_data(self):
        return Signed(*points(7).tensors)

    val_data = train_data

    def compute_loss(self, batch):
        self.loaders[self.training].update(batch[3].tolist())
        if len(self.seen) == getattr(self, "crashes_after", None) and self.training:
            raise RuntimeError("crash")
        return super().compute_loss(batch)


def test_validation_sees_what_an_extension_has_done_to_its_data():
    task, data, means = Line(), points(7), []
    task.val_data = lambda: data

    def shift(trainer):
        means.append(trainer.observation["val_index"])
        data.tensors = (*data.tensors[:2], data.tensors[2] + 1)

    fit(task, epochs=3, loader_workers=1, extensions=[kt.make_extension((1, "epoch"))(shift)])
    assert means == [3, 4, 5]


def test_validation_sees_what_order_samples_has_done_to_its_data():
    data = points(7)

    class Shifting(Line):
        def val_data(self):
            return data

        def order_samples(self, epoch, generator):
            data.tensors = (*data.tensors[:2], torch.full((7,), epoch))
            return range(self.size)

    assert fit(Shifting(size=80), epochs=3, loader_workers=1).observation["val_index"] == 2


def test_the_same_workers_load_every_epoch_and_every_validation_and_then_end():
    trainer = fit(Loaders, epochs=3, loader_workers=1)
    training, validating = trainer.task.loaders.values()
    assert (len(training), len(validating), os.getpid() in training | validating) == (1, 1, False)
    assert trainer.validate()["val_index"] == trainer.observation["val_index"] == 3
    assert not trainer.task.loaders[False].union(training) & {each.pid for each in multiprocessing.active_children()}


def test_workers_end_with_a_run_that_fails():
    task = Loaders()
    task.crashes_after = 1
    with pytest.raises(RuntimeError, match="crash"):
        fit(task, loader_workers=1)
    loaders = task.loaders[True] | task.loaders[False]
    assert len(loaders) == 2
    assert not loaders & {each.pid for each in multiprocessing.active_children()}
