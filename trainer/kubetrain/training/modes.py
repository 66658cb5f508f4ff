"""Training mode and evaluation mode, of modules and of optimizers."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from kubetrain.api.errors import MisconfigurationException
from kubetrain.state.shards import is_distributed
from kubetrain.strategies.gradients import local_part
from kubetrain.strategies.strategy import has_modes, parameters_of


def start_training(model: nn.Module, frozen: set[Tensor]) -> None:
    """Pretrained models arrive in evaluation mode, so that alone does not show intent. With frozen weights, it does.

    `frozen` has the parameters that were frozen at the run's first start, so that a resume sets the same modes.
    """

    def is_frozen(module: nn.Module) -> bool:
        return {parameter in frozen for parameter in module.parameters()} == {True}

    kept = list(_meant_to_stay(model, is_frozen, is_in_pretrained=False))
    model.train()
    for module in kept:
        module.eval()


def _meant_to_stay(
    parent: nn.Module, is_frozen: Callable[[nn.Module], bool], *, is_in_pretrained: bool
) -> Iterator[nn.Module]:
    """The frozen parts of a partly trained model get their dropout too, but keep their running statistics."""
    for child in parent.children():
        if child.training:
            yield from _meant_to_stay(child, is_frozen, is_in_pretrained=is_in_pretrained)
        elif is_in_pretrained and is_frozen(child):
            yield from filter(_keeps_statistics, child.modules())
        elif is_frozen(child) or (parent.training and _keeps_statistics(child)):
            yield child
        else:
            yield from _meant_to_stay(child, is_frozen, is_in_pretrained=True)


def _keeps_statistics(module: nn.Module) -> bool:
    return hasattr(module, "track_running_stats")


@contextlib.contextmanager
def _modes_kept(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Each module gets its own mode back, and through `train`, which some override to unmerge weights."""
    modes = [(module, module.training) for module in modules]
    try:
        yield
    finally:
        for module, training in modes:
            if module.training != training:
                module.train(training)


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    with _modes_kept(model.modules()), torch.no_grad():
        model.eval()
        yield


class OptimizerModes:
    """The optimizers that have `train()` and `eval()`, which put other weights in the model to judge and to keep.

    Until the run has finished they are in training mode between iterations, and so in every checkpoint and rescue.
    The way back from `eval()` is not exact in floating point, so the weights come back from a copy. Training then does
    not depend on how often it was evaluated.
    """

    def __init__(self, model: nn.Module, optimizers: Iterable[Optimizer] = ()) -> None:
        self._optimizers: list[Any] = [each for each in dict.fromkeys(optimizers) if has_modes(each)]
        self._model, self._is_evaluating = model, False

    def train(self) -> None:
        self._is_evaluating = False
        for optimizer in self._optimizers:
            optimizer.train()

    def eval(self) -> None:
        self._is_evaluating = True
        for optimizer in self._optimizers:
            optimizer.eval()

    @contextlib.contextmanager
    def evaluating(self, *, for_good: bool = False) -> Iterator[None]:
        """With `for_good`, only an error leads back to training."""
        if self._is_evaluating or not self._optimizers:
            yield
            return
        trained = [parameter for optimizer in self._optimizers for parameter in _moved_by(optimizer)]
        if any(map(is_distributed, trained)) and not any(map(is_distributed, self._model.parameters())):
            raise MisconfigurationException(
                f"{type(self._optimizers[0]).__name__}.eval() changes the shards, which unsharded() has copied "
                "already. Enter them in this order: `with trainer.evaluating(), trainer.unsharded():`."
            )
        copies = [local_part(each.detach()).to("cpu", copy=True) for each in trained]
        stays = False
        try:
            self.eval()
            yield
            stays = for_good
        finally:
            if not stays:
                self.train()
                for parameter, copy in zip(trained, copies, strict=True):
                    local_part(parameter.detach()).copy_(copy)


def _moved_by(optimizer: Optimizer) -> list[Tensor]:
    """A frozen base can be most of the model, and is not worth a copy."""
    return [each for each in parameters_of(optimizer) if each.requires_grad or optimizer.state.get(each)]
