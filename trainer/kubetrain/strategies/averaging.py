"""Data parallelism for a library that offers only a sum over the ranks."""

from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from kubetrain.strategies.strategy import Forward, Strategy


class AveragingStrategy(Strategy):
    """Every rank holds the whole model. The gradients are averaged once the last backward pass has ended."""

    replicates_state = True

    def __init__(self, lockstep: bool = False) -> None:
        self.in_lockstep = lockstep

    @abstractmethod
    def sum_over_ranks(self, tensors: list[Tensor]) -> list[Tensor]:
        """All ranks give dense tensors of the same shapes, in the same order. They may be overwritten."""

    def bind(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        super().bind(model, optimizers)
        self.in_lockstep |= any(isinstance(module, nn.SyncBatchNorm) for module in model.modules())

    def train_pass(self, forward: Forward, last: bool) -> None:
        forward().backward()
        if last:
            self.average_gradients()

    def average_gradients(self) -> None:
        """A parameter that no rank has used keeps no gradient, so that momentum and weight decay leave it alone."""
        if self.world.size == 1:
            return
        own = [parameter.grad for parameter in self._parameters]
        flags = [flag for each in own for flag in (each is not None, each is not None and each.is_sparse)]
        counts = self.world.sum(flags)
        used = [
            (parameter, sparse == users)
            for parameter, users, sparse in zip(self._parameters, counts[::2], counts[1::2], strict=True)
            if users
        ]
        totals = self.sum_over_ranks([_dense_gradient(parameter) for parameter, _ in used])
        for (parameter, is_sparse), total in zip(used, totals, strict=True):
            mean = total.div_(self.world.size)
            parameter.grad = mean.to_sparse(1) if is_sparse else mean


def _dense_gradient(parameter: Tensor) -> Tensor:
    if parameter.grad is None:
        return torch.zeros_like(parameter)
    return parameter.grad.to_dense() if parameter.grad.is_sparse else parameter.grad
