"""The same training under each library, with all that can be switched off switched off. Each records every loss."""

import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from benchmarks.speed.mlp import MLP

Batches = list[list[Tensor]]
"""Ready made, and on the device already: they cost a peer nothing."""


def plain(mlp: MLP, batches: Batches, epochs: int, device: str) -> None:
    optimizer, losses = mlp.make_optimizer(), []
    for batch in batches * epochs:
        optimizer.zero_grad()
        loss = mlp(*batch)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())


def lightning(mlp: MLP, batches: Batches, epochs: int, device: str, *, barebones: bool = False) -> None:
    from lightning import LightningModule, Trainer

    losses = []

    class Module(LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.mlp = mlp

        def training_step(self, batch: list[Tensor]) -> Tensor:
            loss = self.mlp(*batch)
            if barebones:
                losses.append(loss.item())
            else:
                self.log("loss", loss, batch_size=len(batch[0]))
            return loss

        def configure_optimizers(self) -> Any:
            return mlp.make_optimizer()

    off = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = Trainer(accelerator=device, devices=1, max_epochs=epochs, barebones=barebones, **off)
    trainer.fit(Module(), _Opaque(batches))


class _Opaque:
    """Lightning would take a list for several loaders."""

    def __init__(self, batches: Batches) -> None:
        self._batches = batches

    def __iter__(self) -> Any:
        return iter(self._batches)

    def __len__(self) -> int:
        return len(self._batches)


def fabric(mlp: MLP, batches: Batches, epochs: int, device: str) -> None:
    from lightning import Fabric

    fabric = Fabric(accelerator=device, devices=1)
    _by_hand(*fabric.setup(mlp, mlp.make_optimizer()), fabric.backward, batches * epochs)


def accelerate(mlp: MLP, batches: Batches, epochs: int, device: str) -> None:
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=device == "cpu")
    _by_hand(*accelerator.prepare(mlp, mlp.make_optimizer()), accelerator.backward, batches * epochs)


def _by_hand(model: Any, optimizer: Any, backward: Callable[[Tensor], None], batches: Batches) -> None:
    losses = []
    for batch in batches:
        optimizer.zero_grad()
        loss = model(*batch)
        backward(loss)
        optimizer.step()
        losses.append(loss.item())


def hugging_face(mlp: MLP, batches: Batches, epochs: int, device: str) -> None:
    from transformers import Trainer, TrainingArguments

    losses, named = [], [{"pixels": pixels, "labels": labels} for pixels, labels in batches]

    class OnBatches(Trainer):
        def get_train_dataloader(self) -> Any:
            return named

        def compute_loss(self, model: Any, inputs: Any, **unused: Any) -> Tensor:
            loss = model(**inputs)
            losses.append(loss.item())
            return loss

    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            num_train_epochs=epochs,
            use_cpu=device == "cpu",
            lr_scheduler_type="constant",
            max_grad_norm=0,
            logging_strategy="no",
            logging_nan_inf_filter=False,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        OnBatches(mlp, arguments, train_dataset=named, optimizers=(mlp.make_optimizer(), None)).train()


def ignite(mlp: MLP, batches: Batches, epochs: int, device: str) -> None:
    from ignite.engine import Engine

    optimizer, losses = mlp.make_optimizer(), []

    def step(engine: Engine, batch: list[Tensor]) -> None:
        optimizer.zero_grad()
        loss = mlp(*batch)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

    Engine(step).run(batches, max_epochs=epochs)


def pfn_extras(mlp: MLP, batches: Batches, epochs: int, device: str) -> None:
    import pytorch_pfn_extras as ppe

    losses = []
    mlp.register_forward_hook(lambda module, inputs, loss: losses.append(loss.item()))
    with tempfile.TemporaryDirectory() as folder:
        model = ppe.to(mlp, device)
        trainer = ppe.engine.create_trainer(model, mlp.make_optimizer(), epochs, device=device, out_dir=folder)
        trainer.run([tuple(batch) for batch in batches])


LIGHTNING = "Lightning"
PEERS = {
    "Ignite": ignite,
    "Fabric": fabric,
    "pytorch-pfn-extras": pfn_extras,
    "Accelerate": accelerate,
    "Hugging Face Trainer": hugging_face,
    "Lightning, barebones": partial(lightning, barebones=True),
    LIGHTNING: lightning,
}
