"""`initFrom` takes the weights of a Lightning `.ckpt`, and runs nothing from it."""

import argparse
import collections
import enum
import os
import sys
import types
from pathlib import Path

import pytest

pytest.importorskip("lightning")

import numpy
import torch
from lightning.fabric.utilities.data import AttributeDict

import kubetrain as kt
from tests.lightning_modules.modules import Plain, by_lightning, network
from tests.support.tasks import Line, assert_same, weights_of, with_methods


class BuiltLate(Plain):
    def setup(self, stage):
        self.net = network()


@pytest.mark.parametrize("kind", [Plain, BuiltLate])
def test_load_gives_the_module_itself_with_its_trained_weights(tmp_path, kind):
    trainer = kt.Trainer(kind, params={"lr": 0.1}, epochs=1, output=tmp_path)
    trainer.fit()
    module = kt.load(tmp_path, task=kind)
    assert (type(module), module.hparams.lr, module.training) == (kind, 0.1, False)
    assert_same(module.state_dict(), weights_of(trainer))


class Colour(enum.Enum):
    RED = 1


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def started_from(path, task=Plain, **settings):
    trainer = kt.Trainer(task, init_from=path, **settings)
    return trainer.validate(), weights_of(trainer)


def saved(path, **entries):
    weights = {f"net.{name}": each + 1 for name, each in network().state_dict().items()}
    torch.save({"state_dict": weights} | entries, path)
    return weights


def test_a_file_that_lightning_wrote_gives_its_weights_whatever_its_hyper_parameters(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "elsewhere", elsewhere := types.ModuleType("elsewhere"))
    elsewhere.Config = type("Config", (), {"__module__": "elsewhere"})
    (config := elsewhere.Config()).size = 3
    module = Plain()
    module.hparams.update(
        nested=AttributeDict(a=1, b=AttributeDict(c=2)),
        arguments=argparse.Namespace(folder=Path("data")),
        others=[Colour.RED, config, elsewhere.Config, numpy.arange(3), numpy.float32(1), torch.optim.SGD, network()],
        containers=[collections.defaultdict(list, a=[1]), collections.deque([1, 2]), range(3)],
    )
    weights, values, trainer = by_lightning(module, max_epochs=1)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    monkeypatch.delitem(sys.modules, "elsewhere")
    means, found = started_from(tmp_path / "last.ckpt")
    assert_same(found, weights)
    assert means == pytest.approx({"val_loss": values["val_loss"]})


def test_an_ordinary_task_takes_a_part_of_it(tmp_path):
    def build(self):
        Line.__init__(self)
        self.backbone = network()

    weights = saved(tmp_path / "a.ckpt")
    prefix = {"file": "net", "task": "backbone"}
    _, found = started_from(tmp_path / "a.ckpt", with_methods(__init__=build), init_prefix=prefix)
    assert_same({name: found[name.replace("net", "backbone")] for name in weights}, weights)


@pytest.mark.parametrize("place", ["hyper_parameters", "state_dict"])
@pytest.mark.parametrize("means", ["mkdir", "touch", "exec"])
def test_code_in_the_file_is_not_run(means, place, tmp_path):
    mark = tmp_path / "mark"
    call = {
        "mkdir": Calls(os.mkdir, str(mark)),
        "touch": Calls(Path.touch, mark),
        "exec": Calls(exec, f"open({str(mark)!r}, 'w').close()"),
    }[means]
    weights = saved(path := tmp_path / "a.ckpt", **{place: {"x": call}})
    if place == "state_dict" or means != "exec":  # Nothing can stand in for `os`, or for a method.
        with pytest.raises(kt.MisconfigurationException, match=r"initFrom: cannot read .*If you trust it"):
            started_from(path)
    else:
        assert_same(started_from(path)[1], weights)
    assert not mark.exists()
    torch.load(path, weights_only=False)
    assert mark.exists()


@pytest.mark.parametrize(
    ("words", "make"),
    [
        ("there is no a.ckpt", lambda path: None),
        ("sharded checkpoint", Path.mkdir),
        ("truncated", lambda path: saved(path) and path.write_bytes(path.read_bytes()[:900])),
        ("no state_dict", lambda path: torch.save(network().state_dict(), path)),
        ("it lacks net.0.weight", lambda path: saved(path, state_dict=network().state_dict())),
    ],
)
def test_a_file_that_will_not_do_is_refused(words, make, tmp_path):
    make(tmp_path / "a.ckpt")
    with pytest.raises(kt.MisconfigurationException, match=words):
        started_from(tmp_path / "a.ckpt")
