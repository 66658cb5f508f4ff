"""A small GPT that learns the King James Bible, byte by byte."""

import math
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import kubetrain as kt
from kubetrain.examples.downloads import cached, fetch_bible

_HELD_OUT_EVERY = 100


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.attend = nn.Linear(width, 3 * width)
        self.mix = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, hidden: Tensor) -> Tensor:
        query, key, value = self.attend(self.norm(hidden)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.dropout(self.mix(attended.transpose(1, 2).flatten(2)))
        output: Tensor = hidden + self.dropout(self.mlp(hidden))
        return output


class GPT(kt.Task):
    """`text` is any text file. Default: the output of Debian's `bible` (package bible-kjv), else a download."""

    def __init__(
        self,
        text: Path | None = None,
        layers: int = 4,
        width: int = 128,
        heads: int = 4,
        context: int = 64,
        dropout: float = 0.0,
        lr: float = 3e-3,
    ) -> None:
        super().__init__()
        self.text, self.context, self.lr = text, context, lr
        self.bytes = nn.Embedding(256, width)
        self.places = nn.Embedding(context, width)
        self.blocks = nn.ModuleList(Block(width, heads, dropout) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, 256)

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.bytes(tokens) + self.places(torch.arange(tokens.shape[1], device=tokens.device))
        for block in self.blocks:
            hidden = block(hidden)
        logits: Tensor = self.head(self.norm(hidden))
        return logits

    def prepare(self) -> None:
        if self.text is None:
            fetch_bible()

    def train_data(self) -> TensorDataset:
        return self._windows(held_out=False)

    def val_data(self) -> TensorDataset:
        return self._windows(held_out=True)

    def compute_loss(self, batch: list[Tensor]) -> Tensor:
        tokens = batch[0].long()
        loss = functional.cross_entropy(self(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        kt.report(bits_per_byte=loss / math.log(2))
        return loss

    def predict(self, batch: list[Tensor]) -> Tensor:
        """The likeliest byte after each window."""
        logits: Tensor = self(batch[0][:, -self.context :].long())
        return logits[:, -1].argmax(-1)

    def make_optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.lr, betas=(0.9, 0.95))

    def make_scheduler(self, optimizer: torch.optim.Optimizer, iterations: int) -> torch.optim.lr_scheduler.LRScheduler:
        warm_up = max(iterations // 20, 1)
        return torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min((step + 1) / warm_up, 1 - step / iterations)
        )

    def _windows(self, *, held_out: bool) -> TensorDataset:
        data = torch.frombuffer(bytearray((self.text or cached("kjv.txt")).read_bytes()), dtype=torch.uint8)
        windows = data.unfold(0, self.context + 1, self.context)
        return TensorDataset(windows[(torch.arange(len(windows)) % _HELD_OUT_EVERY == 0) == held_out])
