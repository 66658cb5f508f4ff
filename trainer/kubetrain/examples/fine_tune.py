"""Fine-tunes a language model from the Hugging Face Hub. It needs `transformers`."""

import math
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.data import TensorDataset
from transformers import AutoModelForCausalLM, AutoTokenizer

import kubetrain as kt
from kubetrain.examples.downloads import cached, fetch_bible

_HELD_OUT_EVERY = 20


class FineTune(kt.Task):
    """`model` is a name on the Hub, or a folder. The first `characters` of `text` are used; default: the Bible."""

    def __init__(
        self,
        model: str = "distilbert/distilgpt2",
        text: Path | None = None,
        characters: int = 500_000,
        context: int = 64,
        lr: float = 1e-4,
    ) -> None:
        super().__init__()
        self.text, self.characters, self.context, self.lr = text, characters, context, lr
        self.tokenizer = AutoTokenizer.from_pretrained(model)
        self.model = AutoModelForCausalLM.from_pretrained(model).train()  # It comes in evaluation mode.

    def prepare(self) -> None:
        if self.text is None:
            fetch_bible()

    def train_data(self) -> TensorDataset:
        return self._windows(held_out=False)

    def val_data(self) -> TensorDataset:
        return self._windows(held_out=True)

    def compute_loss(self, batch: list[Tensor]) -> Tensor:
        (tokens,) = batch
        logits = self.model(tokens[:, :-1], use_cache=False).logits
        loss = functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        kt.report(bits_per_token=loss / math.log(2))
        return loss

    def predict(self, batch: list[Tensor]) -> list[str]:
        """The likeliest token after each window, as text."""
        tokens = self.model(batch[0], use_cache=False).logits[:, -1:].argmax(-1)
        return list(self.tokenizer.batch_decode(tokens))

    def make_optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.lr)

    def export(self, folder: Path) -> None:
        self.model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)

    def _windows(self, *, held_out: bool) -> TensorDataset:
        text = (self.text or cached("kjv.txt")).read_text(encoding="utf-8")[: self.characters]
        tokens = torch.tensor(self.tokenizer(text, verbose=False).input_ids)
        windows = tokens.unfold(0, self.context + 1, self.context)
        return TensorDataset(windows[(torch.arange(len(windows)) % _HELD_OUT_EVERY == 0) == held_out])
