"""What kubetrain's loop would not honour is refused by name, or else is warned of with the field to write."""

import inspect
import re

import pytest

pytest.importorskip("lightning")

import lightning
import torch
from lightning.pytorch.core import hooks
from torch.optim import SGD, lr_scheduler
from torch.utils import data

import kubetrain as kt
from kubetrain.cli.main import main
from tests.lightning_modules.modules import Plain, Points, network, points, variant
from tests.support.processes import job_file
from tests.support.tasks import assert_same, fit, sigterm_at


def nothing(*_, **__):
    pass


def loading(method="train_dataloader", **options):
    return {method: lambda self: data.DataLoader(points(28, 0), **options)}


def stepping(action):
    def training_step(self, batch, batch_idx):
        action(self)
        return Plain.training_step(self, batch, batch_idx)

    return {"training_step": training_step}


def scheduling(make=lambda each: lr_scheduler.StepLR(each, 1), **keys):
    def configure_optimizers(self):
        return [optimizer := SGD(self.parameters(), 0.1)], [{"scheduler": make(optimizer), **keys}]

    return {"configure_optimizers": configure_optimizers}


class Backwards(data.Sampler):
    def __iter__(self):
        return iter(range(27, -1, -1))


class OwnLoader(data.DataLoader):
    def __iter__(self):
        yield from super().__iter__()


NOT_CALLED = (
    *("optimizer_step", "optimizer_zero_grad", "backward", "configure_callbacks", "configure_gradient_clipping"),
    *("configure_sharded_model", "on_before_zero_grad", "on_validation_model_eval", "validation_epoch_end", "log"),
)
REFUSED = {
    **{f"overrides {name}": {name: nothing} for name in NOT_CALLED},
    "automatic_optimization": {"automatic_optimization": False},
    "sets automatic_optimization": {"setup": lambda self, stage: setattr(self, "automatic_optimization", False)},
    "dataloader_iter": {"training_step": lambda self, dataloader_iter: None},
    "training_step returned no loss": {"training_step": nothing},
    "must give one optimizer, and gave SGD, SGD": {
        "configure_optimizers": lambda self: [SGD(each.parameters(), 0.1) for each in self.net[::2]]
    },
    "must give one optimizer, and gave NoneType": {"configure_optimizers": nothing},
    "self.trainer.world_size": {"configure_optimizers": lambda self: SGD(self.parameters(), self.trainer.world_size)},
    "self.trainer.strategy": stepping(lambda self: self.trainer.strategy),
    "self.trainer.should_stop": stepping(lambda self: setattr(self.trainer, "should_stop", True)),
    "self.logger": stepping(lambda self: self.logger.experiment),
    "self.all_gather": stepping(lambda self: self.all_gather(1.0)),
    "reduce_fx": stepping(lambda self: self.log("x", 1.0, reduce_fx=torch.median)),
    "returned -1": {"on_train_batch_start": lambda *_: -1},
    "changes its batch": {"on_train_batch_start": lambda self, batch, batch_idx: batch[0].mul_(2).numel()},
    "on_fit_start adds": {"on_fit_start": lambda self: setattr(self, "head", network())},
    'checkpoint["state_dict"]': {"on_save_checkpoint": lambda self, checkpoint: checkpoint["state_dict"].clear()},
    'checkpoint["lr_schedulers"]': {"on_load_checkpoint": lambda self, checkpoint: checkpoint["lr_schedulers"]},
    "the sampler Backwards": loading(batch_size=8, sampler=Backwards()),
    "val_dataloader() has the sampler": loading("val_dataloader", sampler=data.WeightedRandomSampler([1.0] * 28, 9)),
    "the batch_sampler BatchSampler": loading(batch_sampler=data.BatchSampler(range(28), 8, False)),
    "batch_size=None": loading(batch_size=None),
    "own __iter__": {"train_dataloader": lambda self: OwnLoader(points(28, 0), 8)},
    "several loaders": {"train_dataloader": lambda self: [Plain.train_dataloader(self)] * 2},
}
MISTAKEN = {
    "the interval 'batch'": scheduling(interval="batch"),
    'the key "intervall"': scheduling(intervall="step"),
    'no "monitor"': scheduling(lr_scheduler.ReduceLROnPlateau),
    "OneCycleLR of 3 steps": scheduling(lambda each: lr_scheduler.OneCycleLR(each, 1, 3), interval="step"),
    "must define train_dataloader": {"train_dataloader": lightning.LightningModule.train_dataloader},
}


@pytest.mark.parametrize("words", REFUSED | MISTAKEN)
def test_it_is_refused_by_name_before_any_update(words, tmp_path):
    module = variant(**(REFUSED | MISTAKEN)[words])()
    with pytest.raises(kt.MisconfigurationException, match=re.escape(words)) as raised:
        fit(module, output=tmp_path)
    assert ("`framework: lightning`" in str(raised.value)) == (words in REFUSED)
    assert_same(module.net.state_dict(), network().state_dict())


def test_a_hook_that_lightning_adds_later_is_refused(monkeypatch):
    monkeypatch.setattr(hooks.ModelHooks, "on_full_moon", lambda self: None, raising=False)
    with pytest.raises(kt.MisconfigurationException, match="overrides on_full_moon"):
        fit(variant(on_full_moon=nothing))


def test_each_hook_that_is_not_refused_is_called(tmp_path):
    groups = (hooks.ModelHooks, hooks.DataHooks, hooks.CheckpointHooks)
    names = [name for group in groups for name in vars(group) if name[0] != "_" and "predict" not in name]
    base, called, accepted = variant(test_step=nothing, test_dataloader=Plain.val_dataloader), set(), {}

    def noting(name):
        def hook(self, *args, **kwargs):
            called.add(name)
            return inspect.getattr_static(base, name)(self, *args, **kwargs)

        return hook

    for name in names:
        try:
            kt.Trainer(variant(base, **{name: noting(name)}))
        except kt.MisconfigurationException:
            continue
        accepted[name] = noting(name)
    fit(variant(base, **accepted), output=tmp_path, extensions=[sigterm_at(2)])
    fit(variant(base, **accepted), output=tmp_path)
    assert called == accepted.keys()
    assert len(called) > 30


@pytest.mark.parametrize(
    ("words", "members"),
    [
        ('Did you mean "val_loss"', scheduling(lr_scheduler.ReduceLROnPlateau, monitor="val_los")),
        (
            "a resume could change it",
            scheduling(lr_scheduler.ReduceLROnPlateau, monitor="own")
            | {"on_train_epoch_end": lambda self: self.log("own", 1.0)},
        ),
        (
            'setup("test") has changed the trained weights',
            {
                "setup": lambda self, stage: self.net.load_state_dict(network().state_dict()),
                "test_step": nothing,
                "test_dataloader": Plain.val_dataloader,
            },
        ),
    ],
)
def test_what_shows_only_later_is_refused_then_and_no_model_is_written(words, members, tmp_path):
    with pytest.raises(kt.MisconfigurationException, match=re.escape(words)):
        fit(variant(**members), output=tmp_path)
    assert not (tmp_path / "model.safetensors").exists()


@pytest.mark.parametrize(
    ("words", "members", "settings"),
    [
        ("write `batchSize: 8`", {}, {"batch_size": 32}),
        ("write `shuffle: true`", loading(batch_size=8, shuffle=True), {"shuffle": False}),
        ("write `dropLast: false`", {}, {"drop_last": True}),
        ("Write `loaderWorkers: 1`", loading(batch_size=8, num_workers=1), {}),
        ("drop_last=True", loading("val_dataloader", batch_size=8, drop_last=True), {}),
        ("training_step changes self.count", stepping(lambda self: setattr(self, "count", self.global_step)), {}),
        ("changed self.loss", {"on_train_epoch_start": lambda self: setattr(self, "loss", torch.nn.L1Loss())}, {}),
        (None, {}, {"batch_size": 16, "micro_batch_size": 8}),
    ],
)
def test_what_differs_from_lightning_gets_one_warning(words, members, settings, caplog, tmp_path):
    fit(variant(**members), output=tmp_path, **settings)
    warnings = [each.message for each in caplog.records if (each.name, each.levelname) == ("kubetrain", "WARNING")]
    assert [words in each for each in warnings] == ([True] if words else [])


def test_another_data_module_is_another_run(tmp_path):
    class Named(Points):
        def __init__(self, folder: str = "a"):
            super().__init__()
            self.save_hyperparameters()

    fit(Plain, params={"datamodule": Named}, output=tmp_path)
    with pytest.raises(kt.MisconfigurationException, match=r'params.datamodule.options.folder was "a" and is now "b"'):
        fit(Plain, params={"datamodule": Named("b")}, output=tmp_path)


@pytest.mark.parametrize(
    ("params", "words"),
    [
        ({"lr": "1e-2", "datamodule": {"type": "tests.lightning_modules.modules:Points"}}, None),
        ({"lrr": 1}, "spec.params.lrr"),
        ({"datamodule": {"type": "tests.lightning_modules.modules:Plain"}}, "is no LightningDataModule"),
        ({"datamodule": {"type": "tests.lightning_modules.modules:Points", "options": {"siz": 1}}}, "options.siz"),
    ],
)
def test_validate_checks_the_params_of_both_modules(params, words, tmp_path, capsys):
    job = job_file(tmp_path, task="tests.lightning_modules.modules:Plain", params=params, epochs=1)
    assert main(["validate", str(job)]) == (2 if words else 0)
    assert (words or "is a valid TrainingJob") in "".join(capsys.readouterr())
