"""Small tasks, each awkward for a strategy in its own way."""

from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from kubetrain.reporting import report
from kubetrain.training.task import Objective, Task

SAMPLES = 49
"""With batches of 16, the last of an epoch has one sample, and leaves the other ranks with none."""


def _random(seed: int, *shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), device="cpu")


class Classifier(Task):
    def __init__(self, adam: bool = False, dropout: float = 0.0, poisoned: int | None = None) -> None:
        super().__init__()
        self.adam, self.poisoned = adam, poisoned
        self.entry = nn.Linear(6, 11)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(11, 11), nn.Tanh(), nn.Dropout(dropout)) for _ in range(2))
        self.head = nn.Linear(11, 3)

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = self.entry(inputs)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        logits: Tensor = self.head(hidden)
        return logits

    def train_data(self) -> TensorDataset:
        data = self.samples(1, SAMPLES)
        if self.poisoned is not None:
            data.tensors[0][self.poisoned] = torch.nan
        return data

    def val_data(self) -> TensorDataset:
        return self.samples(2, 17)

    def samples(self, seed: int, count: int) -> TensorDataset:
        inputs = _random(seed, count, 6)
        return TensorDataset(inputs, inputs[:, :3].argmax(-1), torch.arange(count))

    def compute_loss(self, batch: Any) -> Tensor:
        logits = self(batch[0])
        report(confidence=logits.softmax(-1).amax(-1).mean())
        return functional.cross_entropy(logits, batch[1])

    def make_optimizer(self) -> torch.optim.Optimizer:
        matrices = [each for name, each in self.named_parameters() if name.endswith("weight")]
        others = [each for name, each in self.named_parameters() if not name.endswith("weight")]
        groups: Any = [{"params": matrices, "weight_decay": 0.01}, {"params": others, "weight_decay": 0.0}]
        # Adam would hide a wrongly scaled gradient.
        return torch.optim.AdamW(groups, lr=0.01) if self.adam else torch.optim.SGD(groups, lr=0.1, momentum=0.9)

    def make_scheduler(self, optimizer: torch.optim.Optimizer, iterations: int) -> Any:
        return torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, iterations)


class Observed(Classifier):
    """Its blocks note the types that they compute in. By its weights alone, fp32 would pass for any precision."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: set[tuple[torch.dtype, torch.dtype]] = set()
        """The types of a block's weights and of its results."""
        for block in self.blocks:
            cast(nn.Sequential, block)[0].register_forward_hook(self._note)

    def _note(self, layer: Any, inputs: Any, output: Tensor) -> None:
        self.seen.add((layer.weight.dtype, output.dtype))


class Tokens(Classifier):
    """Sequences of unequal length, and some micro-batches with no token at all."""

    def samples(self, seed: int, count: int) -> TensorDataset:
        inputs = _random(seed, count, 5, 6)
        lengths = (torch.arange(count) * 7 % 5 + 1) * (torch.arange(count) // 2 % 3 != 1)
        return TensorDataset(inputs, inputs[..., :3].argmax(-1), torch.arange(5) < lengths[:, None])

    def loss_weight(self, batch: Any) -> Tensor:
        tokens: Tensor = batch[2].sum()
        return tokens

    def compute_loss(self, batch: Any) -> Tensor:
        losses = functional.cross_entropy(self(batch[0]).transpose(1, 2), batch[1], reduction="none")
        loss: Tensor = (losses * batch[2]).sum() / batch[2].sum()
        return loss


class OddParameters(Classifier):
    """Tied, frozen and never used parameters, and one that only the samples in `rare` use."""

    def __init__(self, rare: tuple[int, int]) -> None:
        super().__init__()
        self.rare = rare
        self.echo = nn.Linear(6, 11)
        self.echo.weight = self.entry.weight
        self.head.bias.requires_grad_(False)
        self.spare = nn.Linear(2, 2)
        self.boost = nn.Parameter(torch.ones(3))

    def compute_loss(self, batch: Any) -> Tensor:
        inputs, labels, indices = batch
        logits = self(inputs) + self.echo(inputs)[:, :3]
        is_rare = (self.rare[0] <= indices) & (indices < self.rare[1])
        if is_rare.any():
            logits = logits + is_rare[:, None] * self.boost * inputs[:, :3]
        return functional.cross_entropy(logits, labels)


class Adversaries(Task):
    def __init__(self) -> None:
        super().__init__()
        self.generator = nn.Sequential(nn.Linear(3, 7), nn.Tanh(), nn.Linear(7, 2))
        self.critic = nn.Sequential(nn.Linear(2, 7), nn.Tanh(), nn.Linear(7, 1))

    def train_data(self) -> TensorDataset:
        return TensorDataset(_random(3, SAMPLES, 2) + 1, _random(4, SAMPLES, 3))

    def critic_loss(self, batch: Any) -> Tensor:
        real, fake = batch[0], self.generator(batch[1]).detach()
        return functional.softplus(-self.critic(real)).mean() + functional.softplus(self.critic(fake)).mean()

    def generator_loss(self, batch: Any) -> Tensor:
        return functional.softplus(-self.critic(self.generator(batch[1]))).mean()

    def objectives(self) -> list[Objective]:
        return [
            Objective("critic", self.critic_loss, torch.optim.SGD(self.critic.parameters(), 0.1, 0.9)),
            Objective(
                "generator", self.generator_loss, torch.optim.SGD(self.generator.parameters(), 0.1, 0.9), every=2
            ),
        ]
