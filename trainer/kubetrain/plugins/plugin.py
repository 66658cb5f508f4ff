"""The hooks by which strategies, precisions and users take part in training."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import nn
from torch.optim import Optimizer

Replacement = tuple[nn.Module, Sequence[Optimizer], Sequence[Any]]


class Plugin(ABC):
    """Takes part in each step. Only `connect` has to be written; the other hooks do nothing by default."""

    @abstractmethod
    def connect(self, model: nn.Module, *args: Any, **kwargs: Any) -> Replacement | None:
        """Called once before training: on a user's plugin after the strategy's, with the optimizers and schedulers.

        Return None, or `(model, optimizers, schedulers)` to use instead.
        """

    def pre_training(self) -> None:  # noqa: B027
        """Called before the first iteration."""

    def post_training(self) -> None:  # noqa: B027
        """Called after the final evaluation, before the model is written."""

    def pre_optimizer_step(self, optimizer: Optimizer, optimizer_idx: int) -> None:  # noqa: B027
        """Called with the gradients reduced, unscaled and clipped. A skipped iteration has no step."""

    def post_optimizer_step(self, optimizer: Optimizer, optimizer_idx: int) -> None:  # noqa: B027
        """Called after the optimizer's step."""

    def train_step_context(self) -> AbstractContextManager[Any]:
        """Entered around the forward pass of each training micro-batch."""
        return nullcontext()

    def val_step_context(self) -> AbstractContextManager[Any]:
        """Entered around the forward pass of each validation micro-batch."""
        return nullcontext()

    def test_step_context(self) -> AbstractContextManager[Any]:
        """Entered around the forward pass of each test micro-batch."""
        return nullcontext()


def hooks_named(name: str, plugins: Sequence[Plugin]) -> list[Any]:
    """The plugins' methods of that name, without those that would do nothing."""
    hooks = [getattr(plugin, name) for plugin in plugins]
    return [hook for hook in hooks if getattr(hook, "__func__", None) is not getattr(Plugin, name)]


def is_ours(code: object) -> bool:
    """Whether a function, or an object's class, is kubetrain's own, and so known to have no surprises."""
    return str(getattr(code, "__module__", "")).startswith("kubetrain.")
