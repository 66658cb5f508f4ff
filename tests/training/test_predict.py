"""Predictions equal those of plain torch in one process, whatever the ranks, in memory and in files."""

import json
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import kubetrain as kt
from kubetrain.conformance.ranks import on_ranks
from kubetrain.examples.digits import Digits
from kubetrain.examples.gan import GAN
from kubetrain.examples.gpt import GPT
from kubetrain.training import prediction_files
from tests.support.tasks import Line, assert_same, fit, points, weights_of, with_methods


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 8), nn.Linear(8, 4)

    def forward(self, inputs):
        return self.down(self.up(inputs).tanh())


class Scores(Line):
    """Its dropout would show training mode, and its `loss_weight` would lose samples."""

    def __init__(self):
        super().__init__()
        with torch.random.fork_rng([]):
            torch.manual_seed(3)
            self.net = nn.Sequential(Layer(), nn.Dropout(0.5), Layer())

    def tensor_parallel_plan(self):
        return {"net.*.up": "colwise", "net.*.down": "rowwise"}

    def loss_weight(self, batch):
        return 0

    def predict(self, batch):
        inputs, _, numbers = batch
        return {"scores": self.net(inputs), "about": (numbers, [f"sample {each}" for each in numbers.tolist()])}


class Stream(IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(points(self.count))


def check(found, count):
    """Against one pass of plain torch."""
    with torch.no_grad():
        assert_same(found["scores"], Scores().net.eval()(points(count).tensors[0]), 1e-5)
    numbers, texts = found["about"]
    assert (numbers.tolist(), texts) == (list(range(count)), [f"sample {each}" for each in range(count)])


def check_files(folder, count):
    """Returns the number of parts."""
    index, paths = json.loads((folder / "predictions.json").read_text()), sorted(folder.glob("part-*.pt"))
    parts = [torch.load(path) for path in paths]
    places = [
        (path.name, int(part["about"][0][0]), len(part["scores"])) for path, part in zip(paths, parts, strict=True)
    ]
    assert [(each["file"], each["first"], each["samples"]) for each in index["parts"]] == places
    assert (index["finished"], index["samples"]) == (True, count)
    numbers, texts = torch.cat([part["about"][0] for part in parts]), [e for part in parts for e in part["about"][1]]
    check({"scores": torch.cat([part["scores"] for part in parts]), "about": (numbers, texts)}, count)
    return len(parts)


def predicting(method, dataset=None, **settings):
    return kt.Trainer(with_methods(predict=method), batch_size=4, **settings).predict(dataset or points(10))


@pytest.mark.slow
def test_four_ranks_give_each_sample_once_and_in_order_under_any_strategy(tmp_path):
    cases = {
        "ddp": {"strategy": "ddp", "micro_batch_size": 1},
        "fsdp": {"strategy": "fsdp"},
        "tensor": {"strategy": "mesh", "strategy_options": {"tensor": 2}, "micro_batch_size": 3},
    }

    def run():
        prediction_files.PART_BYTES, found = 4000, []
        for name, settings in cases.items():
            trainer = kt.Trainer(Scores, batch_size=8, **settings)
            found += [trainer.predict(points(17)), trainer.predict(Stream(17))]
            assert trainer.predict(points(97), to=tmp_path / name) is None
        with pytest.raises(kt.MisconfigurationException, match="has the predictions of an earlier call"):
            trainer.predict(points(3), to=tmp_path / "ddp")
        return found, trainer.predict(points(1))

    for of_17, of_1 in on_ranks(run, 2, 2):
        check(of_1, 1)
        for found in of_17:
            check(found, 17)
    for name in cases:
        assert 4 < check_files(tmp_path / name, 97) < 97 / 2


@pytest.mark.slow
def test_a_trainer_that_spawns_its_ranks_gets_the_result():
    check(kt.Trainer(Scores(), strategy="ddp_sharded_spawn", devices=2, batch_size=4).predict(points(5)), 5)


def test_one_process_with_several_devices_and_loader_workers():
    check(kt.Trainer(Scores, strategy="dp", devices=3, batch_size=6, loader_workers=1).predict(points(13)), 13)


def test_a_parallel_stream_whose_parts_end_unevenly_has_no_empty_places():
    class Part:
        def __init__(self, index, count):
            self.numbers = range(100 * index, 100 * index + 1 + 3 * index)

        def __iter__(self):
            return iter(self.numbers)

        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            pass

    found = predicting(lambda self, batch: batch, kt.ParallelStream(Part, parts=2), micro_batch_size=1)
    assert found.tolist() == [0, 100, 101, 102, 103]


def test_it_runs_in_the_precision_of_the_run_and_leaves_training_as_it_was():
    def predict(self, batch):
        assert (self.training, torch.is_grad_enabled()) == (False, False)
        return self.net(batch[0] + torch.rand(4))

    found = []
    extension = kt.make_extension()(lambda trainer: found.append(trainer.predict(points(3))))
    trainer = fit(with_methods(predict=predict), precision="bf16", extensions=[extension])
    assert {each.dtype for each in found} == {torch.bfloat16}
    assert_same(weights_of(trainer), weights_of(fit(precision="bf16")))


def test_the_kinds_of_result():
    pair = namedtuple("pair", "array ragged")

    def predict(self, batch):
        names, numbers = batch
        return {"names": names, "none": None, "pair": pair(numbers.numpy(), [torch.ones(each) for each in numbers])}

    found = predicting(predict, [(f"n{each}", each) for each in range(6)])
    assert (found["names"], found["none"]) == ([f"n{each}" for each in range(6)], None)
    assert_same(found["pair"].array, torch.arange(6))
    assert [len(each) for each in found["pair"].ragged] == list(range(6))
    assert predicting(lambda self, batch: np.char.upper(batch), list("abcde")) == list("ABCDE")


def test_the_default_gives_forward_the_inputs():
    task = Digits()
    images = task.val_data().tensors[0]
    for dataset in (task.val_data(), images):
        assert_same(kt.Trainer(task).predict(dataset), task.net(images), 1e-5)
    assert_same(task.predict(images), task.net(images))


def test_the_other_examples_predict():
    windows = TensorDataset(torch.zeros(3, 65, dtype=torch.uint8))
    assert kt.Trainer(GPT, params={"layers": 1}).predict(windows).shape == (3,)
    assert kt.Trainer(GAN).predict(TensorDataset(torch.zeros(3, 64))).shape == (3, 64)


@pytest.mark.parametrize(
    ("methods", "dataset", "message"),
    [
        ({}, points(3), r"Line must define predict\(self, batch\), or forward"),
        ({"forward": lambda self, inputs, mask=None: inputs}, points(3), "which of a batch's 3 items forward gets"),
        ({"predict": lambda self, text, length: text}, points(3), "Line.predict is something else"),
        ({"predict": lambda self, batch: None}, points(3), "returned None"),
        ({"predict": lambda self, batch: {"a": batch[0].sum()}}, points(3), r"result\['a'\] is a tensor of shape \(\)"),
        ({"predict": lambda self, batch: batch}, points(2), "a list of 3. Several results go in a tuple or a dict"),
        ({"predict": lambda self, batch: batch[0] @ batch[0].T}, points(5), r"shape \(4,\) in one and .* \(1,\) in"),
        ({"predict": lambda self, batch: batch}, DataLoader(points(3)), "got a DataLoader. Pass its dataset"),
        ({"predict": lambda self, batch: batch}, {"a": points(3)}, "got a dict"),
        ({"predict": lambda self, batch: batch}, [], "no samples"),
    ],
)
def test_what_cannot_be_predicted_is_refused_with_its_cause(methods, dataset, message):
    with pytest.raises(kt.MisconfigurationException, match=message):
        kt.Trainer(with_methods(**methods), batch_size=4).predict(dataset)


@pytest.mark.parametrize(
    "take",
    [
        lambda task: setattr(task, "predict", own := nn.Identity()) or own,
        lambda task: task.add_module("predict", own := nn.Identity()) or own,
        lambda task: setattr(task, "predict", own := nn.Parameter(torch.ones(1))) or own,
        lambda task: task.register_buffer("predict", own := torch.ones(1)) or own,
        lambda task: setattr(task, "predict", own := "a setting") or own,
    ],
)
def test_a_task_that_has_a_part_named_predict_keeps_it_and_trains(take):
    own = take(task := Line())
    assert fit(task).task.predict is own
    with pytest.raises(kt.MisconfigurationException, match="is something else"):
        kt.Trainer(task).predict(points(3))


def test_a_task_that_has_another_predict_from_any_base_trains_as_before():
    class Model:
        def predict(self, inputs, temperature):
            return self.net(inputs) / temperature

    class Both(Line, Model):
        def compute_loss(self, batch):
            return (self.predict(batch[0], 1.0) - batch[1]).square().mean()

    assert_same(weights_of(fit(Both)), weights_of(fit()))


def test_an_unfinished_call_shows_and_the_next_leaves_none_of_its_parts(tmp_path, monkeypatch):
    def failing(self, batch):
        return Scores.predict(self, batch) if batch[2][0] < 12 else 1 / 0

    monkeypatch.setattr(prediction_files, "PART_BYTES", 1)
    with pytest.raises(ZeroDivisionError):
        kt.Trainer(with_methods(Scores, predict=failing), batch_size=3).predict(points(20), to=tmp_path)
    assert len(list(tmp_path.glob("part-*"))) == 4
    assert json.loads((tmp_path / "predictions.json").read_text())["finished"] is False
    (tmp_path / "notes.txt").write_text("mine")
    kt.Trainer(Scores, batch_size=5).predict(points(7), to=tmp_path)
    assert (check_files(tmp_path, 7), (tmp_path / "notes.txt").read_text()) == (2, "mine")


@pytest.mark.parametrize("name", ["part-000000000000.pt", "predictions.json"])
def test_nothing_of_the_users_is_overwritten(tmp_path, name):
    (path := tmp_path / name).write_text('{"finished": false}')
    for to, message in (
        (tmp_path, f"has files already, such as {name}"),
        (path, "is a file"),
        ("s4://b/c", "s3://BUCKET"),
    ):
        with pytest.raises(kt.MisconfigurationException, match=message):
            kt.Trainer(Scores).predict(points(3), to=to)
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], '{"finished": false}')
