"""A GAN that learns to draw digits: two objectives, each with its own optimizer."""

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus
from torch.utils.data import TensorDataset

import kubetrain as kt
from kubetrain.examples.digits import load_digits


def _network(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, 128), nn.LeakyReLU(0.2), nn.Linear(128, 128), nn.LeakyReLU(0.2), nn.Linear(128, outputs)
    )


class GAN(kt.Task):
    def __init__(self, lr: float = 1e-3, noise: int = 16) -> None:
        super().__init__()
        self.lr, self.noise = lr, noise
        self.generator, self.critic = _network(noise, 64), _network(64, 1)

    def train_data(self) -> TensorDataset:
        return TensorDataset(load_digits()[0])

    def objectives(self) -> list[kt.Objective]:
        return [
            kt.Objective("critic", self.critic_loss, self._adam(self.critic)),
            kt.Objective("generator", self.generator_loss, self._adam(self.generator)),
        ]

    def critic_loss(self, batch: list[Tensor]) -> Tensor:
        real, fake = batch[0], self.draw_like(batch[0]).detach()
        kt.report(pixel_gap=(real.mean(0) - fake.mean(0)).abs().mean())
        return softplus(-self.critic(real)).mean() + softplus(self.critic(fake)).mean()

    def generator_loss(self, batch: list[Tensor]) -> Tensor:
        return softplus(-self.critic(self.draw_like(batch[0]))).mean()

    def predict(self, batch: list[Tensor]) -> Tensor:
        """A new image for each sample."""
        return self.draw_like(batch[0])

    def draw_like(self, real: Tensor) -> Tensor:
        return torch.sigmoid(self.generator(torch.randn_like(real[:, : self.noise])))

    def _adam(self, network: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.Adam(network.parameters(), self.lr, betas=(0.5, 0.999))
