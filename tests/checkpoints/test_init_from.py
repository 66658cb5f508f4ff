"""`initFrom` with a folder of shards, and with a part of a model."""

import json

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import kubetrain as kt
from kubetrain.conformance.ranks import on_ranks
from kubetrain.state.tensor_files import FileTensor
from tests.support.tasks import Line, assert_same, weights_of

STORED = {"body.weight": torch.randn(6, 4).bfloat16(), "body.bias": torch.randn(6), "head.weight": torch.randn(9, 6)}


class Headed(Line):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 1))


@pytest.fixture
def shards(tmp_path):
    places = {name: f"model-0000{number}-of-00003.safetensors" for number, name in enumerate(STORED, start=1)}
    for name, file in places.items():
        save_file({name: STORED[name]}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return tmp_path


def first_weights(**settings):
    (trainer := kt.Trainer(Headed, batch_size=8, **settings)).validate()
    return weights_of(trainer)


def expected():
    return first_weights() | {f"net.0.{name}": STORED[f"body.{name}"].float() for name in ("weight", "bias")}


def test_a_part_of_a_folder_of_shards_fills_a_part_of_the_task(shards):
    assert_same(first_weights(init_from=shards, init_prefix={"file": "body", "task": "net.0"}), expected())


@pytest.mark.parametrize(
    ("prefix", "words"),
    [
        ({"file": "bdy", "task": "net.0"}, 'initPrefix.file: .* has nothing under it. Did you mean "body"'),
        ({"file": "body", "task": "nett.0"}, 'initPrefix.task: the task has nothing under it. Did you mean "net.0"'),
        ({"file": "head", "task": "net.1"}, r"it lacks net.1.bias; net.1.weight is \[9, 6\] there"),
        ({}, "do not fit the task"),
    ],
)
def test_a_part_that_does_not_fit_is_named(shards, prefix, words):
    with pytest.raises(kt.MisconfigurationException, match=words):
        first_weights(init_from=shards, init_prefix=prefix)


def test_a_missing_shard_is_named(shards):
    (shards / "model-00002-of-00003.safetensors").unlink()
    with pytest.raises(kt.MisconfigurationException, match="model-00002-of-00003"):
        first_weights(init_from=shards)


@pytest.mark.slow
def test_each_rank_reads_only_its_own_rows(shards):
    def load():
        counts, read = [], FileTensor.read
        FileTensor.read = lambda self, box: counts.append(box.numel) or read(self, box)
        return first_weights(strategy="fsdp", init_from=shards, init_prefix={"file": "body", "task": "net.0"}), sum(
            counts
        )

    for weights, elements in on_ranks(load, 2):
        assert_same(weights, expected())
        assert elements == 15
