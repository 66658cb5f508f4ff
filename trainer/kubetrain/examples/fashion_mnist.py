"""A small convolutional network on Fashion-MNIST: 70,000 images of clothes, by Zalando Research (MIT licence)."""

import gzip
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import kubetrain as kt
from kubetrain.examples.downloads import cached, download, keep

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
_SOURCE = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion"
_FILES = [f"{part}-{kind}-ubyte.gz" for part in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")]
_HELD_OUT = 5000


def _layer(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.MaxPool2d(2), nn.GroupNorm(4, outputs), nn.ReLU())


class FashionMNIST(kt.Task):
    """`folder` holds the four .gz files. Default: Debian's dataset-fashion-mnist, else a download."""

    def __init__(self, lr: float = 4e-3, folder: Path | None = None) -> None:
        super().__init__()
        self.lr = lr
        self.folder = folder or (DEBIAN_FOLDER if DEBIAN_FOLDER.is_dir() else cached("fashion-mnist"))
        # GroupNorm, unlike BatchNorm, gives the same model at any number of ranks.
        self.features = nn.Sequential(_layer(1, 16), _layer(16, 32))
        self.head = nn.Sequential(
            nn.Flatten(), nn.Dropout(0.2), nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)
        )

    def forward(self, images: Tensor) -> Tensor:
        """A score for each of the ten classes, which is also what `predict` gives. Pixels are from 0 to 255."""
        logits: Tensor = self.head(self.features(images / 127.5 - 1))
        return logits

    def prepare(self) -> None:
        for name in _FILES:
            if not (self.folder / name).exists():
                keep(
                    self.folder / name, download(f"{_SOURCE}/{name}", "Put the files somewhere, and set params.folder.")
                )

    def train_data(self) -> TensorDataset:
        return TensorDataset(*self._read("train")[_HELD_OUT:])

    def val_data(self) -> TensorDataset:
        return TensorDataset(*self._read("train")[:_HELD_OUT])

    def test_data(self) -> TensorDataset:
        return self._read("t10k")

    def compute_loss(self, batch: list[Tensor]) -> Tensor:
        logits, labels = self(batch[0]), batch[1].long()
        kt.report(accuracy=(logits.argmax(-1) == labels).float().mean())
        return nn.functional.cross_entropy(logits, labels)

    def make_optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.lr)

    def make_scheduler(self, optimizer: torch.optim.Optimizer, iterations: int) -> torch.optim.lr_scheduler.LRScheduler:
        return torch.optim.lr_scheduler.OneCycleLR(optimizer, self.lr, total_steps=iterations)

    def _read(self, part: str) -> TensorDataset:
        def values(kind: str, header: int) -> Tensor:
            data = gzip.decompress((self.folder / f"{part}-{kind}-ubyte.gz").read_bytes())
            return torch.frombuffer(bytearray(data), dtype=torch.uint8, offset=header)

        return TensorDataset(values("images-idx3", 16).view(-1, 1, 28, 28), values("labels-idx1", 8))
