import dataclasses
import itertools
from collections import namedtuple

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, IterableDataset, random_split

import kubetrain as kt
from kubetrain.data.batches import Layout
from kubetrain.data.seeds import derive
from kubetrain.data.transfer import transfer
from tests.support.tasks import Line, Noisy, assert_same, fit, points, weights_of


def flat(batches):
    return list(itertools.chain.from_iterable(batches))


def test_each_epoch_has_every_sample_once_in_a_new_order_with_a_short_last_batch():
    seen = fit().task.seen
    assert [len(batch) for batch in seen] == [8, 8, 4] * 2
    assert sorted(flat(seen[:3])) == sorted(flat(seen[3:])) == list(range(20))
    assert flat(seen[:3]) != flat(seen[3:])


def test_the_order_depends_on_the_seed_and_not_on_how_it_is_cut_or_loaded():
    order = flat(fit().task.seen)
    assert order == flat(fit(micro_batch_size=3, loader_workers=2).task.seen) == flat(fit(batch_size=5).task.seen)
    assert order != flat(fit(seed=1).task.seen)


def test_without_shuffle_the_order_is_the_datasets_own():
    assert flat(fit(shuffle=False).task.seen) == list(range(20)) * 2


def test_the_order_and_the_seeds_are_those_that_stored_runs_were_made_with():
    assert derive(0, "forward", 1, 0, 0) == 2298853894853200073
    assert fit(iterations=1).task.seen == [[13, 16, 1, 6, 12, 2, 17, 5]]


@pytest.mark.parametrize(("epochs", "iterations", "expected"), [(2, 4, 4), (1, 100, 3), (None, 7, 7)])
def test_whichever_limit_comes_first_ends_the_run(epochs, iterations, expected):
    trainer = fit(epochs=epochs, iterations=iterations)
    assert trainer.iteration == trainer.iterations == expected


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.integers(1, 40), st.none() | st.integers(1, 9), st.integers(1, 5), st.integers(1, 3))
def test_the_ranks_share_out_every_sample_exactly_once(samples, micro_batch_size, ranks, lanes):
    layouts = [Layout(40, micro_batch_size, rank, ranks, lanes) for rank in range(ranks)]
    spans = [layout.cut(samples).spans[number] for layout in layouts for number in layout.cut(samples).own]
    assert sorted(flat(range(samples)[span] for span in spans)) == list(range(samples))
    assert all(span.stop > span.start for span in spans)
    assert len({len(layout.cut(samples).passes) for layout in layouts}) == 1


def test_augmentation_and_dropout_do_not_depend_on_loader_workers_or_on_what_else_draws():
    disturbed = fit(Noisy, loader_workers=2, params={"evaluates": True}, extensions=[lambda _: torch.rand(5)])
    assert_same(weights_of(disturbed), weights_of(fit(Noisy)))


def test_each_micro_batch_draws_its_own_numbers():
    draws = []

    class Drawing(Line):
        def compute_loss(self, batch):
            draws.append(torch.rand(()).item())
            return super().compute_loss(batch)

    fit(Drawing, micro_batch_size=4)
    assert len(set(draws)) == len(draws) == 10


def test_a_class_is_built_after_seeding_and_an_instance_keeps_its_weights():
    torch.manual_seed(3)
    task = Line()
    before = task.net.weight.detach().clone()
    assert_same(kt.Trainer(Line, seed=3).task.net.weight, before)
    assert_same(kt.Trainer(task, seed=4).task.net.weight, before)


def test_a_random_split_is_the_same_split_for_training_and_validation():
    class Split(Line):
        def train_data(self):
            return random_split(points(20), [15, 5])[0]

        def val_data(self):
            self.held_out = random_split(points(20), [15, 5])[1]
            return self.held_out

    task = fit(Split, epochs=1).task
    assert sorted(flat(task.seen) + task.held_out.indices) == list(range(20))


def test_prepare_comes_once_before_the_data_and_collate_makes_the_batches():
    events = []

    class Custom(Line):
        def prepare(self):
            events.append("prepare")

        def train_data(self):
            events.append("data")
            return ["a", "bb", "ccc"]

        def collate(self, samples):
            return "".join(samples)

        def compute_loss(self, batch):
            events.append(batch)
            return self.net.bias.sum()

    fit(Custom, batch_size=2, epochs=1, shuffle=False).validate()
    assert events == ["prepare", "data", "abb", "ccc"]


def test_a_user_written_order_is_followed():
    class Weighted(Line):
        def order_samples(self, epoch, generator):
            return torch.multinomial(torch.tensor([0.0] * 18 + [1, 1]), 10, True, generator=generator)

    seen = fit(Weighted).task.seen
    assert ([len(batch) for batch in seen], set(flat(seen))) == ([8, 2, 8, 2], {18, 19})


class Once(IterableDataset):
    def __init__(self):
        self.samples = iter(points(5))

    def __iter__(self):
        return self.samples


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (DataLoader(points(4)), "returned a DataLoader"),
        (points(0), "no samples"),
        (iter([1]), "Return a Dataset"),
        (None, "returned None"),
        (Once(), "must start over"),
    ],
)
def test_unusable_data_is_refused(data, message):
    task = Line()
    task.train_data = lambda: data
    with pytest.raises(kt.MisconfigurationException, match=message):
        fit(task)


def test_any_shape_of_batch_is_moved_and_the_original_left_alone():
    Pair = namedtuple("Pair", "a b")
    Record = dataclasses.make_dataclass("Record", ["value"], frozen=True)
    batch = {"pair": Pair(torch.ones(1), ["text", torch.ones(1).long()]), "record": Record(torch.ones(1))}
    batch["packed"] = torch.nn.utils.rnn.pack_sequence([torch.ones(2)])
    moved = transfer(batch, torch.device("meta"))
    assert (moved["pair"].a.is_meta, moved["pair"].b[1].is_meta, moved["pair"].b[0]) == (True, True, "text")
    assert (moved["record"].value.is_meta, moved["packed"].data.is_meta, moved["packed"].batch_sizes.is_cpu) == (
        True,
    ) * 3
    assert (batch["record"].value.is_meta, batch["pair"].a.is_meta) == (False, False)
