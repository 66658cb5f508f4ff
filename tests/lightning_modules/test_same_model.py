"""A LightningModule under kubetrain's loop gives what Lightning's own Trainer gives on the same batches."""

import subprocess
import sys

import pytest

pytest.importorskip("lightning")

import cloudpickle
import torch
import torchmetrics
from safetensors.torch import load_file
from torch.nn import functional as F
from torch.optim import SGD, AdamW, lr_scheduler
from torch.utils import data

import kubetrain as kt
from kubetrain.training.launch import call_on_ranks
from tests.lightning_modules.modules import (
    Busy,
    KilledInValidation,
    Plain,
    Points,
    by_lightning,
    network,
    points,
    variant,
)
from tests.support.processes import ENVIRONMENT, job_file, kubetrain
from tests.support.tasks import assert_same, crash_at, fit, log_of, sigterm_at, weights_of

CLOSE = 1e-5
BUSY = {"params": {"datamodule": {"type": "tests.lightning_modules.modules:Points"}}, "batch_size": 8, "epochs": 3}
CLIP = {"gradient_clip": {"value": 0.5}}


@pytest.fixture(scope="module")
def busy():
    """Weights and values."""
    weights, values, trainer = by_lightning(module := Busy(), Points(), max_epochs=3, gradient_clip_val=0.5)
    weights = {name: each.clone() for name, each in weights.items()}
    module.setup = lambda stage: None  # Or Lightning would test new layers.
    return weights, values | trainer.test(module, Points(), verbose=False)[0]


def assert_values(found, expected):
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=CLOSE)


def one_cycle(self, optimizer):
    scheduler = lr_scheduler.OneCycleLR(optimizer, 0.5, total_steps=self.trainer.estimated_stepping_batches)
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def plateau(optimizer, mode="min"):
    return lr_scheduler.ReduceLROnPlateau(optimizer, mode, factor=0.5, patience=0, threshold=0.5)


def halving(optimizer):
    return lr_scheduler.StepLR(optimizer, 1, 0.5)


def in_dict(make, **keys):
    return lambda self, optimizer: {"optimizer": optimizer, "lr_scheduler": {"scheduler": make(optimizer), **keys}}


RETURNS = {
    "an optimizer": lambda self, optimizer: optimizer,
    "a list": lambda self, optimizer: [optimizer],
    "AdamW": lambda self, optimizer: AdamW(self.parameters(), 0.05),
    "two lists": lambda self, optimizer: ([optimizer], [halving(optimizer)]),
    "a dict": lambda self, each: {
        "optimizer": each,
        "lr_scheduler": lr_scheduler.CosineAnnealingLR(each, self.trainer.max_epochs),
    },
    "a list of dicts": lambda self, optimizer: [{"optimizer": optimizer, "lr_scheduler": halving(optimizer)}],
    "each step": one_cycle,
    "every third step": in_dict(halving, interval="step", frequency=3),
    "every second epoch": in_dict(halving, frequency=2),
    "a plateau": lambda self, each: {"optimizer": each, "lr_scheduler": plateau(each), "monitor": "val_loss"},
    "a plateau upwards": in_dict(lambda each: plateau(each, "max"), monitor="val_loss", frequency=2),
    "a plateau of an epoch's mean": in_dict(plateau, monitor="train_loss_epoch"),
    "a plateau of each step": in_dict(plateau, monitor="train_loss", interval="step"),
    "a plateau that waits": in_dict(plateau, monitor="val_loss", interval="step", strict=False),
}


def returning(name):
    return variant(configure_optimizers=lambda self: RETURNS[name](self, SGD(self.parameters(), 0.3, momentum=0.9)))


@pytest.mark.parametrize("name", RETURNS)
def test_what_configure_optimizers_returns_is_followed_also_across_a_resume(name, tmp_path):
    weights, values, oracle = by_lightning(returning(name)(), max_epochs=5)
    settings = {"epochs": 5, "micro_batch_size": 3, "output": tmp_path}
    assert fit(returning(name), extensions=[sigterm_at(6)], **settings).iteration == 6
    trainer = fit(returning(name), **settings)
    assert_same(load_file(tmp_path / "model.safetensors"), weights, CLOSE)
    assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(oracle.optimizers[0].param_groups[0]["lr"])
    expected = {name: values[name] for name in ("val_loss", "train_loss_epoch")}
    assert_values(log_of(tmp_path)[-1], expected | {"train_loss": values["train_loss_step"]})


@pytest.mark.parametrize("name", ["two lists", "every third step", "every second epoch", "a plateau"])
def test_a_run_that_ended_within_an_epoch_and_is_made_longer_keeps_its_schedule(name, tmp_path):
    fit(returning(name), epochs=None, iterations=10, output=tmp_path)
    longer = fit(returning(name), epochs=5, output=tmp_path)
    assert_same(weights_of(longer), by_lightning(returning(name)(), max_epochs=5)[0], CLOSE)


def test_hooks_and_logged_values_are_lightnings(busy):
    trainer = fit(Busy, **BUSY, **CLIP)
    assert_same(weights_of(trainer), busy[0], CLOSE)
    assert_values(trainer.observation, busy[1])
    assert set(trainer.observation) == {"loss", *busy[1]}


@pytest.mark.parametrize("iteration", [1, 4, 6, 8, 12])
@pytest.mark.parametrize("fault", [sigterm_at, crash_at])
def test_a_resume_gives_the_same_bits_whatever_the_hooks_have_done(fault, iteration, tmp_path):
    whole = fit(Busy, **BUSY)
    settings = BUSY | {"output": tmp_path, "checkpoint": {"trigger": "1 iteration"}}
    if fault is crash_at:
        with pytest.raises(RuntimeError, match="crash"):
            fit(Busy, extensions=[fault(iteration)], **settings)
    else:
        fit(Busy, extensions=[fault(iteration)], **settings)
    for _ in ("resumed", "finished already"):
        trainer = fit(Busy, **settings)
        assert_same(weights_of(trainer), weights_of(whole))
        assert dict(trainer.observation) == dict(whole.observation)


def test_hooks_come_in_lightnings_order_with_its_counts():
    moments = ("start", "epoch_start", "batch_start", "batch_end", "epoch_end", "end")
    names = [f"on_{stage}_{moment}" for stage in ("train", "validation") for moment in moments]
    names += ["on_fit_start", "on_fit_end", "on_before_backward", "on_after_backward", "on_before_optimizer_step"]
    names += ["prepare_data", "setup", "configure_model", "teardown"]
    calls = []

    def noting(name):
        def hook(self, *arguments, **stage):
            places = [each for each in arguments if type(each) is int]
            calls.append((name, self.current_epoch, self.global_step, self.training, *places[:1], *stage.values()))

        return hook

    kind = variant(**{name: noting(name) for name in names})
    by_lightning(kind(), max_epochs=2)
    expected, calls = calls, []
    fit(kind)
    assert calls == expected


def test_several_loaders_and_metric_objects_give_lightnings_values():
    class Measured(Plain):
        def __init__(self):
            super().__init__()
            of = {"task": "multiclass", "num_classes": 3, "average": "macro"}
            self.seen = torchmetrics.Accuracy(**of)
            self.scores = torchmetrics.MetricCollection([torchmetrics.Recall(**of), torchmetrics.Precision(**of)])

        def training_step(self, batch):
            self.seen(logits := self(batch[0]), batch[1])
            self.log("seen", self.seen, on_step=True, on_epoch=True)
            self.log("samples", float(len(logits)), on_step=False, on_epoch=True, reduce_fx=torch.sum)
            self.log("weighted", logits.mean(), on_step=False, on_epoch=True, batch_size=int(batch[1].sum()))
            return F.cross_entropy(logits, batch[1])

        def validation_step(self, batch, batch_idx, dataloader_idx):
            self.log("mean", self(batch[0]).mean() + batch_idx, batch_size=int(batch[1].sum()) + 1)
            if dataloader_idx:
                self.scores.update(self(batch[0]), batch[1])
                self.log_dict(self.scores, add_dataloader_idx=False)

        def val_dataloader(self):
            return [data.DataLoader(points(13, 1), batch_size=6), data.DataLoader(points(9, 2), batch_size=2)]

    _, values, _ = by_lightning(Measured(), max_epochs=2)
    values["seen"] = values.pop("seen_step")
    assert_values(fit(Measured).observation, values)


def test_a_loaders_collate_fn_and_drop_last_are_honoured():
    def collate(samples):
        x, y = data.default_collate(samples)
        return x - x.mean(0), y

    kind = variant(train_dataloader=lambda self: data.DataLoader(points(28, 0), 8, collate_fn=collate, drop_last=True))
    trainer = fit(kind)
    assert trainer.iteration == 6
    assert_same(weights_of(trainer), by_lightning(kind(), max_epochs=2)[0], CLOSE)


@pytest.mark.parametrize(
    ("options", "samples"),
    [
        ({"shuffle": True}, set(range(16))),
        ({"sampler": data.SubsetRandomSampler(range(4, 12))}, set(range(4, 12))),
        ({"sampler": data.WeightedRandomSampler([1.0] * 8 + [0.0] * 8, 8, replacement=False)}, set(range(8))),
    ],
)
def test_a_random_sampler_gives_its_samples_in_a_new_order_each_epoch(options, samples):
    seen = []

    def training_step(self, batch, batch_idx):
        seen.extend(batch.tolist())
        return self.net(torch.ones(4)).sum()

    fit(variant(training_step=training_step, train_dataloader=lambda _: data.DataLoader(range(16), 8, **options)))
    first, second = seen[: len(samples)], seen[len(samples) :]
    assert set(first) == set(second) == samples
    assert first != second


def test_a_dataset_that_a_hook_changes_is_read_afterwards_and_resumes(tmp_path):
    class Growing(data.Dataset):
        factor = 1.0

        def __len__(self):
            return 28

        def __getitem__(self, index):
            x, y = points(28, 0)[index]
            return x * self.factor, y

    def on_train_epoch_start(self):
        self.trainer.train_dataloader.dataset.factor = 2.0 + self.current_epoch

    kind = variant(train_dataloader=lambda _: data.DataLoader(Growing(), 8), on_train_epoch_start=on_train_epoch_start)
    fit(kind, output=tmp_path, extensions=[sigterm_at(6)])
    assert_same(weights_of(fit(kind, output=tmp_path)), by_lightning(kind(), max_epochs=2)[0], CLOSE)


def test_the_modules_own_entries_of_a_checkpoint_and_its_modes_come_back(tmp_path):
    class Counting(Plain):
        def __init__(self):
            super().__init__()
            self.net.insert(1, torch.nn.BatchNorm1d(8).eval())
            self.count = 0

        def training_step(self, batch, batch_idx):
            self.count += 1
            return super().training_step(batch, batch_idx) / self.count

        def on_train_epoch_start(self):
            if self.current_epoch == 1:
                self.net.train()

        def on_save_checkpoint(self, checkpoint):
            checkpoint["count"] = self.count

        def on_load_checkpoint(self, checkpoint):
            self.count = checkpoint["count"]

    fit(Counting, output=tmp_path, extensions=[sigterm_at(6)])
    assert_same(weights_of(fit(Counting, output=tmp_path)), by_lightning(Counting(), max_epochs=2)[0], CLOSE)


def test_an_instance_of_the_other_package_is_trained_and_left_fit_for_lightning():
    package = pytest.importorskip("pytorch_lightning")

    class Other(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.train_data = network(), points(28, 0)

        def training_step(self, batch, batch_idx):
            self.log("train_loss", loss := F.cross_entropy(self.net(batch[0]), batch[1]))
            return loss

        def configure_optimizers(self):
            return SGD(self.parameters(), 0.3)

    datamodule = package.LightningDataModule()
    datamodule.train_dataloader = lambda: data.DataLoader(points(28, 0), 8)
    fit(module := Other(), params={"datamodule": datamodule})
    found, values, _ = by_lightning(module, datamodule, package=package, max_epochs=1)
    assert_same(found, by_lightning(Other(), datamodule, package=package, max_epochs=3)[0], CLOSE)
    assert "train_loss" in values


@pytest.mark.slow
def test_a_run_that_fit_spawns_on_two_ranks_resumes_on_one(busy, tmp_path):
    settings = BUSY | CLIP | {"output": tmp_path}
    first = fit(Busy, devices=2, strategy="ddp_spawn", extensions=[sigterm_at(6)], **settings)
    assert (first.iteration, first.state) == (6, "INTERRUPTED")
    trainer = fit(Busy, **settings)
    assert_same(weights_of(trainer), busy[0], CLOSE)
    assert_values(trainer.observation, busy[1])


@pytest.mark.slow
def test_a_job_file_resumes_one_ranks_run_on_three_shards_and_outlives_a_kill(busy, tmp_path):
    params = BUSY["params"] | {"kills_at": 9}
    fit(Busy, **BUSY | CLIP | {"params": params}, output=tmp_path / "out", extensions=[sigterm_at(3)])
    job = job_file(
        tmp_path,
        task="tests.lightning_modules.modules:Busy",
        params=params,
        devices=3,
        accelerator="cpu",
        strategy="fsdp",
        batchSize=8,
        microBatchSize=2,
        epochs=3,
        gradientClip={"value": 0.5},
        output="out",
    )
    result = kubetrain("run", job, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "killed").exists()
    assert_same(load_file(tmp_path / "out/model.safetensors"), busy[0], CLOSE)
    assert_values(log_of(tmp_path / "out")[-1], busy[1])


@pytest.mark.slow
def test_a_survivor_of_a_kill_in_validation_hands_on_what_the_hooks_have_done(tmp_path):
    task = "tests.lightning_modules.modules:KilledInValidation"
    spec = {"params": BUSY["params"], "replicas": 2, "accelerator": "cpu", "batchSize": 8, "epochs": 3, "output": "out"}
    result = kubetrain("run", job_file(tmp_path, task=task, strategy="ddp", **spec), cwd=tmp_path)
    assert "Rescued iteration 8" in result.stderr
    expected = by_lightning(KilledInValidation(), Points(), max_epochs=3)[0]
    assert_same(load_file(tmp_path / "out/model.safetensors"), expected, CLOSE)


@pytest.mark.slow
def test_shards_take_a_ckpt_and_refuse_the_hooks_that_need_whole_weights(tmp_path):
    by_lightning(module := Plain(), max_epochs=1)[2].save_checkpoint(path := tmp_path / "last.ckpt")
    drawing = variant(on_fit_start=lambda self: torch.nn.init.normal_(self.net[0].weight))
    sampling = variant(on_validation_epoch_end=lambda self: self(torch.ones(4)))

    def on_each_rank():
        with pytest.raises(kt.MisconfigurationException, match="on_fit_start uses weights and random numbers"):
            fit(drawing, strategy="fsdp", devices=2)
        with pytest.raises(kt.MisconfigurationException, match="on_validation_epoch_end needs whole weights"):
            fit(sampling, strategy="ddp_sharded", devices=2)
        return weights_of(fit(Plain, strategy="fsdp", devices=2, init_from=path))

    found = call_on_ranks(cloudpickle.dumps(on_each_rank), 1, 2, timeout=300)[0]
    assert_same(found, by_lightning(module, max_epochs=2)[0], CLOSE)


@pytest.mark.slow
def test_an_ordinary_task_does_not_import_lightning():
    code = "import sys; from tests.support.tasks import fit; fit(); print([m for m in sys.modules if 'lightning' in m])"
    printed = subprocess.run([sys.executable, "-c", code], env=ENVIRONMENT, capture_output=True, text=True, check=True)
    assert printed.stdout.strip() == "['kubetrain.state.lightning_file']"


def test_a_stored_model_is_evaluated_without_training(tmp_path):
    trained = fit(Plain, output=tmp_path, extensions=[kt.WeightAverage()])
    assert kt.Trainer(Plain, init_from=tmp_path).validate() == {"val_loss": trained.observation["val_loss"]}
    assert trained.observation["val_averaged_loss"] != trained.observation["val_loss"]
