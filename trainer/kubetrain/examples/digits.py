"""A small network on scikit-learn's 1,797 handwritten digits."""

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import kubetrain as kt


def load_digits() -> tuple[Tensor, Tensor]:
    """Images as 64 values from 0 to 1, and their labels."""
    try:
        from sklearn import datasets
    except ImportError as error:
        raise kt.MisconfigurationException(
            "The digits come with scikit-learn. Install it, or kubetrain's `examples` extra."
        ) from error
    images, labels = datasets.load_digits(return_X_y=True)
    return torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)


class Digits(kt.Task):
    def __init__(self, lr: float = 1e-2, hidden: int = 128) -> None:
        super().__init__()
        self.lr = lr
        self.net = nn.Sequential(nn.Linear(64, hidden), nn.ReLU(), nn.Linear(hidden, 10))

    def forward(self, images: Tensor) -> Tensor:
        """A score for each of the ten digits, which is also what `predict` gives."""
        logits: Tensor = self.net(images)
        return logits

    def train_data(self) -> TensorDataset:
        return self._part(held_out=False)

    def val_data(self) -> TensorDataset:
        return self._part(held_out=True)

    def compute_loss(self, batch: list[Tensor]) -> Tensor:
        images, labels = batch
        logits = self(images)
        kt.report(accuracy=(logits.argmax(-1) == labels).float().mean())
        return nn.functional.cross_entropy(logits, labels)

    def make_optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.lr)

    def make_scheduler(self, optimizer: torch.optim.Optimizer, iterations: int) -> torch.optim.lr_scheduler.LRScheduler:
        return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, iterations)

    def _part(self, *, held_out: bool) -> TensorDataset:
        images, labels = load_digits()
        chosen = (torch.arange(len(labels)) % 5 == 0) == held_out
        return TensorDataset(images[chosen], labels[chosen])
