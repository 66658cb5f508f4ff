"""The libraries' Trainers in this process, failing every few steps. The oracle is the Trainer as it comes, unbroken."""

import contextlib
import types
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from kubetrain.api.errors import MisconfigurationException
from kubetrain.api.spec.training import CheckpointPolicy
from kubetrain.scripts import recovery
from tests.support.language import save_model

pytestmark = pytest.mark.filterwarnings("ignore")

X = torch.linspace(-1, 1, 88).view(22, 4)


class Fault(Exception):
    pass


class Faults:
    """Its count is in a list, which is no part of a callback's saved state."""

    def __init__(self, after):
        self.left = [after]

    def tick(self):
        self.left[0] -= 1
        if self.left[0] == 0:
            raise Fault


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return (self.samples[each] for each in torch.randperm(len(self.samples)))


@pytest.fixture
def recovers(tmp_path, monkeypatch, restart):
    """Returns the results of the unbroken run and of the broken one, once it has checked their weights."""

    def recovers(adapt, kind, method, train, every=4):
        expected = train(tmp_path / "unbroken", Faults(0))
        monkeypatch.setenv("KUBETRAIN_OUTPUT", str(tmp_path / "out"))
        monkeypatch.setattr(recovery, "CheckpointPolicy", lambda: CheckpointPolicy(trigger="1 iteration"))
        monkeypatch.setattr(kind, method, getattr(kind, method))
        adapt(kind)
        found, starts = None, 0
        while not found and (starts := starts + 1) < 30:
            restart()
            with contextlib.suppress(Fault):
                found = train(tmp_path / "out", Faults(every))
        restart()
        again = train(tmp_path / "out", Faults(1))  # It has finished, and so takes no step.
        assert starts > 2
        for each in (found, again):
            torch.testing.assert_close(each.weights, expected.weights, rtol=0, atol=0)
        return expected, found

    return recovers


class TestTransformers:
    @pytest.fixture
    def library(self):
        return pytest.importorskip("transformers")

    @pytest.fixture
    def check(self, library, recovers):
        from kubetrain.scripts.transformers_trainer import adapt

        return lambda train: recovers(adapt, library.Trainer, "train", train)

    @staticmethod
    def failing(library, faults):
        class Failing(library.TrainerCallback):
            def on_optimizer_step(self, *_, **__):
                faults.tick()

        return Failing()

    def trainer_for(self, library, folder, faults, *, is_stream=False, callbacks=(), **settings):
        class Net(nn.Sequential):
            def forward(self, x, labels):
                return {"loss": nn.functional.mse_loss(super().forward(x), labels)}

        library.set_seed(0)
        data = [{"x": x, "labels": x.sum(0, keepdim=True)} for x in X]
        settings = {"per_device_train_batch_size": 4, "learning_rate": 0.05, "logging_steps": 3} | settings
        return library.Trainer(
            Net(nn.Linear(4, 8), nn.Dropout(0.3), nn.Linear(8, 1)),
            library.TrainingArguments(folder, use_cpu=True, disable_tqdm=True, **settings),
            train_dataset=Stream(data) if is_stream else data,
            eval_dataset=data,
            callbacks=[self.failing(library, faults), *callbacks],
        )

    @pytest.mark.parametrize(
        "settings",
        [
            {"gradient_accumulation_steps": 4, "num_train_epochs": 6},
            {"is_stream": True, "max_steps": 14, "gradient_accumulation_steps": 2},
            {"eval_on_start": True, "eval_strategy": "epoch", "lr_scheduler_type": "reduce_lr_on_plateau"},
            {"dataloader_num_workers": 1, "max_steps": 11},
        ],
        ids=str,
    )
    def test_weights_and_logged_losses_are_those_of_an_unbroken_run(self, library, check, settings):
        def train(folder, faults):
            (trainer := self.trainer_for(library, folder, faults, **settings)).train()
            losses = [
                (each["step"], each["epoch"], each["loss"]) for each in trainer.state.log_history if "loss" in each
            ]
            return types.SimpleNamespace(weights=trainer.model.state_dict(), losses=losses)

        expected, found = check(train)
        assert found.losses == expected.losses != []

    def test_early_stopping_keeps_its_count_and_the_best_model_is_loaded(self, library, check):
        def train(folder, faults):
            settings = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "load_best_model_at_end": True}
            stopping = library.EarlyStoppingCallback(early_stopping_patience=4, early_stopping_threshold=0.5)
            trainer = self.trainer_for(library, folder, faults, callbacks=[stopping], max_steps=99, **settings)
            return types.SimpleNamespace(steps=trainer.train().global_step, weights=trainer.model.state_dict())

        expected, found = check(train)
        assert found.steps == expected.steps < 99

    def test_callbacks_see_each_epoch_begin_as_it_first_did(self, library, check):
        class Thinning(library.TrainerCallback):
            def on_epoch_begin(self, args, state, control, model, **_):
                model[1].forward = partial(nn.functional.dropout, p=state.epoch / 10 + state.global_step / 100)

        def train(folder, faults):
            (trainer := self.trainer_for(library, folder, faults, callbacks=[Thinning()])).train()
            return types.SimpleNamespace(weights=trainer.model.state_dict())

        check(train)

    def test_a_script_that_resumes_from_its_own_checkpoints_too_is_exact(self, library, check):
        def train(folder, faults):
            trainer = self.trainer_for(library, folder, faults, save_steps=4, callbacks=[ReportCallback()])
            trainer.train(resume_from_checkpoint=any(folder.glob("checkpoint-*")))
            return types.SimpleNamespace(weights=trainer.model.state_dict())

        from kubetrain.huggingface import ReportCallback

        check(train)

    def test_dpo_with_lora_is_exact_and_saves_only_the_adapters(self, library, check, tmp_path, restart, monkeypatch):
        trl, peft, datasets = map(pytest.importorskip, ("trl", "peft", "datasets"))
        answers = [str(each * each) for each in range(8)]
        pairs = {"prompt": [f"{each}? " for each in range(8)], "chosen": answers, "rejected": answers[::-1]}

        def train(folder, faults, model=save_model(tmp_path / "model")):  # noqa: B008
            library.set_seed(0)
            trainer = trl.DPOTrainer(
                model,
                args=trl.DPOConfig(folder, per_device_train_batch_size=3, learning_rate=0.01, bf16=False, use_cpu=True),
                train_dataset=datasets.Dataset.from_dict(pairs),
                peft_config=peft.LoraConfig(r=2, target_modules="all-linear"),
                callbacks=[self.failing(library, faults)],
            )
            trainer.train()
            return types.SimpleNamespace(weights=trainer.model.state_dict())

        check(train)
        from kubetrain.state.checkpoints import Checkpoints
        from kubetrain.state.storage import open_storage

        saved = Checkpoints(open_storage(str(tmp_path / "out/session"))).at(9).manifest().state["weights"]
        assert saved
        assert all(".lora_" in name for name in saved)
        restart()
        monkeypatch.setenv("KUBETRAIN_OUTPUT", str(tmp_path / "half"))
        with pytest.raises(Fault):
            train(tmp_path / "half", Faults(3))
        restart()
        with pytest.raises(MisconfigurationException, match="frozen weights under the adapters are not those"):
            train(tmp_path / "out", Faults(0), save_model(tmp_path / "other", seed=1))

    @pytest.mark.parametrize(
        ("name", "settings", "words"),
        [
            ("GRPOTrainer", {}, "GRPOTrainer keeps what it has generated"),
            ("Trainer", {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}, "persistent_workers"),
            ("Trainer", {"ignore_data_skip": True}, "not saved by kubetrain, and a fault starts it anew: ignore_data"),
            ("Trainer", {}, "transformers 99.1.0 has not been tested"),
        ],
    )
    def test_what_cannot_be_exact_is_named(self, library, tmp_path, monkeypatch, caplog, name, settings, words):
        import sys

        from kubetrain.scripts.transformers_trainer import adapt

        trainer = self.trainer_for(library, tmp_path, Faults(0), max_steps=2, **settings)
        trainer.__class__ = type(name, (library.Trainer,), {})
        adapt(type(trainer))
        monkeypatch.setattr(sys.modules["transformers"], "__version__", "99.1.0")
        assert trainer.train().global_step == 2
        assert words in caplog.text


class TestLightning:
    @pytest.fixture
    def library(self):
        return pytest.importorskip("lightning.pytorch")

    @staticmethod
    def module_for(library, faults, seed=0):
        torchmetrics = pytest.importorskip("torchmetrics")

        class Module(library.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1))
                self.error, self.noise, self.means = torchmetrics.MeanAbsoluteError(), 1.0, []

            def training_step(self, batch, batch_idx):
                x, y = batch
                found = self.net(x + self.noise * torch.randn_like(x) + batch_idx / 10 + self.shift[0])
                self.noise *= 0.9
                self.error(found, y)
                self.log("error", self.error, on_step=False, on_epoch=True)
                self.log("train_loss", loss := nn.functional.mse_loss(found, y), on_step=False, on_epoch=True)
                return loss

            def on_train_epoch_start(self):
                self.net[2].p *= 0.9
                self.shift = [self.global_step / 10]

            def validation_step(self, batch):
                self.log("val_loss", nn.functional.mse_loss(self.net(batch[0]), batch[1]))

            def on_before_optimizer_step(self, optimizer):
                faults.tick()

            def on_train_epoch_end(self):
                means = self.trainer.callback_metrics
                self.optimizers().param_groups[0]["weight_decay"] = float(means["error"] + means["train_loss"])

            def configure_optimizers(self):
                optimizer = torch.optim.AdamW(self.parameters(), 0.05)
                by_step = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
                plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
                return [optimizer], [
                    {"scheduler": by_step, "interval": "step"},
                    {"scheduler": plateau, "monitor": "train_loss"},
                ]

        if seed is not None:
            library.seed_everything(seed, verbose=False)
        return Module()

    @pytest.mark.parametrize(
        "case", ["accumulating", "a stream", "max_steps", "early stopping", "its own resume", "reloading", "old name"]
    )
    def test_weights_and_counts_are_those_of_an_unbroken_run(self, library, recovers, case):
        from kubetrain.scripts.lightning_trainer import adapt

        library = pytest.importorskip("pytorch_lightning") if case == "old name" else library

        def train(folder, faults):
            module, data = self.module_for(library, faults), TensorDataset(X, X.sum(1, keepdim=True))
            saving = library.callbacks.ModelCheckpoint(folder / "own", every_n_train_steps=4, save_last=True)
            settings = {
                "accumulating": {"accumulate_grad_batches": 4, "max_epochs": 5},
                "max_steps": {"max_steps": 14, "val_check_interval": 4, "check_val_every_n_epoch": None},
                "early stopping": {"max_epochs": 9, "callbacks": [library.callbacks.EarlyStopping("val_loss", 9, 2)]},
                "its own resume": {"callbacks": [saving]},
                "reloading": {"reload_dataloaders_every_n_epochs": 1},
            }.get(case, {})
            quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
            trainer = library.Trainer(
                **{"max_epochs": 3} | settings | quiet, default_root_dir=folder, accelerator="cpu"
            )
            loader = DataLoader(Stream(data), 4) if case == "a stream" else DataLoader(data, 4, shuffle=True)
            trainer.fit(module, loader, DataLoader(data, 11), ckpt_path="last" if case == "its own resume" else None)
            return types.SimpleNamespace(weights=module.state_dict(), at=(trainer.global_step, trainer.current_epoch))

        expected, found = recovers(adapt, library.Trainer, "fit", train)
        assert found.at == expected.at

    def test_manual_optimization_a_nested_fit_and_the_best_checkpoint_come_out_the_same(self, library, recovers):
        from kubetrain.scripts.lightning_trainer import adapt

        quiet = dict.fromkeys(("enable_progress_bar", "enable_model_summary"), False) | {"accelerator": "cpu"}
        loader = DataLoader(TensorDataset(X[:20], X[:20].sum(1, keepdim=True)), 4, shuffle=True)

        def train(folder, faults):
            class Manual(library.LightningModule):
                def __init__(module):
                    super().__init__()
                    module.net, module.automatic_optimization = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 1)), False

                def training_step(module, batch, batch_idx):
                    faults.tick()
                    module.manual_backward(nn.functional.mse_loss(module.net(batch[0]), batch[1]))
                    module.log("score", float(abs(module.current_epoch - 1)))
                    for optimizer in module.optimizers()[: 1 + batch_idx % 2]:
                        optimizer.step()
                        optimizer.zero_grad()

                def on_train_epoch_end(module):
                    probe = library.Trainer(max_steps=2, logger=False, enable_checkpointing=False, **quiet)
                    probe.fit(self.module_for(library, Faults(0), seed=None), loader, loader)

                def configure_optimizers(module):
                    return [torch.optim.SGD(each.parameters(), 0.05) for each in module.net]

            library.seed_everything(0, verbose=False)
            best, logger = library.callbacks.ModelCheckpoint(monitor="score"), library.loggers.CSVLogger(folder)
            library.Trainer(max_epochs=4, callbacks=[best], logger=logger, **quiet).fit(module := Manual(), loader)
            return types.SimpleNamespace(weights=module.state_dict(), best=best.best_model_path.rpartition("/")[2])

        expected, found = recovers(adapt, library.Trainer, "fit", train, every=6)
        assert found.best == expected.best == "epoch=1-step=14.ckpt"

    @pytest.mark.parametrize(
        ("change", "words"),
        [
            (lambda module, callback: setattr(callback, "mean", [torch.ones(1)]), "Changing holds tensors"),
            (lambda module, callback: module.trainer.strategy.setup_optimizers(module.trainer), "were replaced"),
            (
                lambda module, callback: setattr(module.trainer.datamodule, "state_dict", lambda: {"a": X.mean}),
                "pickle",
            ),
        ],
    )
    def test_what_cannot_be_exact_is_named_and_the_script_goes_on(
        self, library, monkeypatch, tmp_path, caplog, change, words
    ):
        from kubetrain.scripts.lightning_trainer import adapt

        class Changing(library.Callback):
            def on_train_epoch_end(self, trainer, module):
                change(module, self)

        monkeypatch.setenv("KUBETRAIN_OUTPUT", str(tmp_path))
        monkeypatch.setattr(library.Trainer, "fit", library.Trainer.fit)
        adapt(library.Trainer)
        data = library.LightningDataModule.from_datasets(*[TensorDataset(X, X[:, :1])] * 2, batch_size=11)
        trainer = library.Trainer(max_epochs=2, callbacks=[Changing()], default_root_dir=tmp_path, accelerator="cpu")
        trainer.fit(self.module_for(library, Faults(0)), data)
        assert (trainer.global_step, words in caplog.text) == (4, True)
