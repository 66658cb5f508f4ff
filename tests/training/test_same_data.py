"""Ranks whose data differs are found out, and no others."""

import dataclasses
import multiprocessing
import os
import random
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils.data import Dataset, IterableDataset, Subset, TensorDataset

import kubetrain as kt
from kubetrain.conformance.ranks import on_ranks
from kubetrain.data.comparison import compare_batch
from kubetrain.data.outlines import digest_of, outline_of, side_texts, unlike
from tests.support.outages import warnings_logged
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


class Stream(Rows):
    def __init__(self, samples):
        self.rows = samples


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


class RarelyFlipped(Subset):
    """As an augmentation with a small probability may turn out: in the first read on one rank, and then never."""

    __getitems__, flips = None, True

    def __getitem__(self, index):
        inputs, *rest = self.dataset[index]
        flips, self.flips = self.flips and rank() == 1, False
        return inputs.flip(0) if flips else inputs, *rest


class Cached(Jittered):
    """Keeps the first result of each augmentation."""

    def __getitem__(self, index):
        return vars(self).setdefault("cache", {}).setdefault(index, super().__getitem__(index))


def with_text(text, rows=range(20)):
    return [(*sample, text.format(rank=rank(), index=index)) for index, sample in enumerate(Subset(points(40), rows))]


def shuffled_by_rank():
    return random.Random(rank()).sample(range(20), 20)


DIFFERENT = {
    "a stream split by rank": ("train_data", lambda _: Rows(range(rank(), 40, 2)), 0, "stream of train_data() is an"),
    "a stream in another order": ("train_data", lambda _: Rows(shuffled_by_rank()), 0, "the first sample[0] differs"),
    "a longer stream": ("train_data", lambda _: Rows(range(16 + rank())), 1, "in batch 2: its length differs"),
    "a stream to evaluate": ("val_data", lambda _: Rows(shuffled_by_rank()), 3, "stream of val_data() is another"),
    "tensors": ("train_data", lambda _: points(20, seed=rank()), 0, "another dataset on rank 1 than on rank 0"),
    "augmented": ("train_data", lambda _: Jittered(rows=shuffled_by_rank()), 0, "sample[1] differs"),
    "text alone": ("train_data", lambda _: [f"/data/{each}.png" for each in shuffled_by_rank()], 0, "sample differs"),
    "tensors and text": ("train_data", lambda _: with_text("{rank}", shuffled_by_rank()), 0, "sample[0] differs"),
    "a stream that differs in text, and later in tensors": (
        "train_data",
        lambda _: Stream(with_text("{rank}", [*range(8), *shuffled_by_rank()])),
        1,
        "in batch 2: the first sample[0] differs",
    ),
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
def test_rounding_augmentation_and_side_text_pass_and_the_comparison_leaves_a_dataset_as_it_was():
    def train():
        fork_loaders_as_a_job_does()

        def on(data, **settings):
            return fit(with_methods(train_data=lambda _: data), epochs=1, **settings).iteration

        factor, seeded, for_workers = 1 + 1e-6 * rank(), Jittered(seed=0), Jittered()
        inputs, *rest = points(20).tensors
        found = [on(Rows(range(20), factor)), on(TensorDataset(inputs * factor, *rest)), on(Jittered()), on(seeded)]
        assert on(RarelyFlipped(points(20), range(20))) == on(cached := Cached(seed=0), loader_workers=1) == 3
        assert not hasattr(cached, "cache")
        for text, count in (("/tmp/cache-{rank}/{index}.png", 0), ("read by {rank}", 1)):
            for data in (with_text(text), Stream(with_text(text))):
                with (
                    warnings_logged() as said,
                    mock.patch("kubetrain.training.loop.compare_batch", wraps=compare_batch) as compared,
                ):
                    assert on(data) == 3
                assert ["has other text on rank 1" in each for each in said] == [True] * count * (rank() == 0)
                assert compared.call_count == count * isinstance(data, Stream)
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
        lambda number: f"/data/{number}/",
        lambda number: f"{number} apples and/or pears",
        lambda number: f"<b>{number}</b>",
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


@pytest.mark.parametrize("kind", [str, Path, lambda path: np.array([path])])
def test_a_path_counts_by_its_last_part(kind):
    one, other = (outline_of({"sample": kind(f"{folder}/3.png")}) for folder in ("/tmp/my cache-9", "cache-10"))
    assert (unlike(one, other), digest_of(one)) == ([], digest_of(other))


def test_only_text_in_a_sample_with_an_array_may_differ():
    parts = {"its length": "8 0", "first": ("a review", 1, np.int64(1)), "last": {"x": np.ones(2), "from": ["a host"]}}
    assert side_texts(outline_of(parts)) == {"last['from'][0]"}
