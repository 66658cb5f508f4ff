"""Ranks whose data differs are found out, and no others."""

import dataclasses
import multiprocessing
import os
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import Dataset, IterableDataset, Subset, TensorDataset

import kubetrain as kt
from kubetrain.conformance.ranks import on_ranks
from kubetrain.data.outlines import digest_of, outline_of, unlike
from tests.support.tasks import fit, points, with_methods


def rank():
    return int(os.environ["RANK"])


def fork_loaders_as_a_job_does():
    multiprocessing.set_start_method("fork", force=True)


class Rows(IterableDataset):
    def __init__(self, rows, factor=1.0):
        self.rows = [(inputs * factor, *rest) for inputs, *rest in Subset(points(40), rows)]

    def __iter__(self):
        return iter(self.rows)


class Jittered(Dataset):
    """Augments with a generator of its own, and notes which processes have read it."""

    def __init__(self, seed=None, rows=range(20)):
        self.rows, self.transforms, self.readers = Subset(points(40), rows), [np.random.default_rng(seed)], set()

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        self.readers.add(os.getpid())
        inputs, *rest = self.rows[index]
        return inputs + self.transforms[0].random(), *rest


def shuffled_by_rank():
    return random.Random(rank()).sample(range(20), 20)


DIFFERENT = {
    "a stream split by rank": ("train_data", lambda _: Rows(range(rank(), 40, 2)), 0, "stream of train_data() is an"),
    "a stream in another order": ("train_data", lambda _: Rows(shuffled_by_rank()), 0, "the first sample[0] differs"),
    "a longer stream": ("train_data", lambda _: Rows(range(16 + rank())), 1, "in batch 2: its length differs"),
    "a stream to evaluate": ("val_data", lambda _: Rows(shuffled_by_rank()), 3, "stream of val_data() is another"),
    "tensors": ("train_data", lambda _: points(20, seed=rank()), 0, "another dataset on rank 1 than on rank 0"),
    "augmented": ("train_data", lambda _: Jittered(rows=shuffled_by_rank()), 0, "sample[1] differs"),
    "a named set": ("test_data", lambda _: {"x": points(9, seed=rank())}, 0, "test_data()['x'] is another dataset"),
    "other names": ("val_data", lambda _: {f"of_{rank()}": points(9)}, 0, "val_data()['of_1']\": 9} on rank 1"),
    "an order": ("order_samples", lambda *_: shuffled_by_rank(), 0, "order_samples() gives another order on rank 1"),
}


@pytest.mark.slow
def test_streams_datasets_and_orders_that_differ_are_refused_on_all_ranks_before_they_are_trained_on():
    def refuse_each():
        fork_loaders_as_a_job_does()
        for method, function, iteration, message in DIFFERENT.values():
            trainer = kt.Trainer(with_methods(**{method: function}), batch_size=8, epochs=1)
            with pytest.raises(kt.MisconfigurationException) as refusal:
                trainer.fit()
            assert (message in str(refusal.value), trainer.iteration) == (True, iteration), refusal.value
        with pytest.raises(kt.MisconfigurationException, match="another dataset"):
            fit(with_methods(train_data=DIFFERENT["augmented"][1]), loader_workers=1)
        return True

    assert on_ranks(refuse_each, 2) == [True] * 2


@pytest.mark.slow
def test_rounding_and_augmentation_pass_and_the_comparison_leaves_a_dataset_as_it_was():
    def train():
        fork_loaders_as_a_job_does()

        def on(data, **settings):
            return fit(with_methods(train_data=lambda _: data), epochs=1, **settings).iteration

        factor, seeded, for_workers = 1 + 1e-6 * rank(), Jittered(seed=0), Jittered()
        inputs, *rest = points(20).tensors
        found = [on(Rows(range(20), factor)), on(TensorDataset(inputs * factor, *rest)), on(Jittered()), on(seeded)]
        return [*found, on(for_workers, loader_workers=1)], seeded.transforms[0].random(), for_workers.readers

    after_own_samples = np.random.default_rng(0).random(11)[10]
    assert on_ranks(train, 2) == [([3] * 5, after_own_samples, set())] * 2


@dataclasses.dataclass
class Record:
    value: object


@pytest.mark.parametrize(
    "make",
    [
        int,
        float,
        str,
        lambda number: bytes([number]) * 10**6,
        lambda number: Path(f"{number}.jpg"),
        lambda number: {"tokens": [number] * 1000, "handle": object()},
        lambda number: Record(np.full((28, 28), number, np.uint8)),
        lambda number: np.float32(number),
        lambda number: np.array([str(number)]),
        lambda number: torch.tensor([torch.nan, torch.inf, number], dtype=torch.bfloat16),
        lambda number: torch.zeros(number, 3).T,
        lambda number: [0] * number,
    ],
)
def test_any_kind_of_sample_is_like_itself_and_unlike_another(make):
    one, same, other = (outline_of({"sample": make(number)}) for number in (1, 1, 2))
    assert (unlike(one, same), digest_of(one)) == ([], digest_of(same))
    assert unlike(one, other)
    assert digest_of(one) != digest_of(other)
