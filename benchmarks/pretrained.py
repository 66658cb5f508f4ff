"""What loading, saving, resuming and exporting a pretrained Llama of 1.3 GB add to a rank's memory, on four ranks.

    python benchmarks/pretrained.py

Each figure is the kernel's peak of a rank's resident memory in that phase, less what it had at the phase's start. The
state is there before a save or an export, so it is added to those. Exits 1 if a figure is over its limit: 1.3 times
the rank's share of the state, one block, and for a save or an export one staged copy of what is saved.
"""

import os
import re
import signal
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

import kubetrain as kt
from kubetrain.cli.table import print_table
from kubetrain.conformance.ranks import on_ranks
from kubetrain.huggingface import pretrained

RANKS = 4
SIZES = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 20, "num_attention_heads": 16}
MOST_OUTPUT_OVER_ADAPTER = 15


class Tuned(kt.Task):
    def __init__(self, folder: str, lora: int) -> None:
        super().__init__()
        self.model = pretrained(transformers.AutoModelForCausalLM, folder, dtype=torch.float32)
        if lora:
            self.model = peft.get_peft_model(self.model, peft.LoraConfig(r=lora, target_modules="all-linear"))

    def train_data(self) -> Any:
        return torch.randint(1000, (64, 8))

    def compute_loss(self, batch: torch.Tensor) -> Any:
        return self.model(input_ids=batch, labels=batch, use_cache=False).loss

    def make_optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW([each for each in self.parameters() if each.requires_grad], 1e-5)


def memory(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


class Phases(kt.Extension):
    """The first lasts until training begins, and the second from its last iteration on."""

    priority = kt.PRIORITY_READER - 10

    def __init__(self, stops: bool) -> None:
        self.stops, self.peaks = stops, []
        self.begin()

    def begin(self) -> None:
        Path("/proc/self/clear_refs").write_text("5")
        self.start = memory("VmRSS")

    def end(self) -> None:
        self.peaks.append(memory("VmHWM") - self.start)

    def initialize(self, trainer: kt.Trainer) -> None:
        self.end()

    def __call__(self, trainer: kt.Trainer) -> None:
        self.begin()
        if self.stops:
            os.kill(os.getpid(), signal.SIGTERM)


def run(folder: str, lora: int, output: str, stops: bool) -> list[int]:
    transformers.LlamaForCausalLM, peft.LoraModel  # noqa: B018  Importing them is no part of any phase.
    phases = Phases(stops)
    settings = {"strategy": "fsdp", "batch_size": RANKS, "iterations": 2, "output": output, "extensions": [phases]}
    kt.Trainer(Tuned, params={"folder": folder, "lora": lora}, **settings).fit()
    phases.end()
    return phases.peaks


def main() -> int:
    rows, is_over = [("Run", "Phase", "MB", "Limit", "Ratio")], False
    with tempfile.TemporaryDirectory() as folder:
        model = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**SIZES), dtype=torch.bfloat16)
        model.save_pretrained(base := f"{folder}/base", max_shard_size="200MB")
        size, block = 4 * model.num_parameters(), 4 * sum(each.numel() for each in model.model.layers[0].parameters())
        del model
        for name, lora in (("All weights", 0), ("LoRA", 16)):
            output = Path(folder, name)
            peaks = [
                on_ranks(partial(run, base, lora, str(output), stops), RANKS, timeout=900) for stops in (True, False)
            ]
            (loading, saving), (resuming, exporting) = (map(max, zip(*each, strict=True)) for each in peaks)
            adapter = sum(each.stat().st_size for each in output.glob("export/adapter_model.safetensors"))
            saved = 3 * (adapter or size) / RANKS
            share = saved + size / RANKS * bool(lora)
            first_weights = (size + adapter) / RANKS
            for phase, added, limit in (
                ("Loading", loading, 1.3 * first_weights + block),
                ("Saving", share + saving, 1.3 * share + block + saved),
                ("Resuming", resuming, 1.3 * share + block),
                ("Saving and exporting", share + exporting, 1.3 * share + block + saved),
            ):
                rows.append((name, phase, f"{added / 1e6:.0f}", f"{limit / 1e6:.0f}", f"{added / limit:.2f}"))
                is_over |= added > limit
        stored = sum(each.stat().st_size for each in output.rglob("*") if each.is_file()) / adapter
    print_table(rows)
    print(f"The model has {size / 1e9:.2f} GB.")
    print(f"With two checkpoints, the LoRA run's output is {stored:.1f} times its adapter.")
    return int(is_over or stored > MOST_OUTPUT_OVER_ADAPTER)


if __name__ == "__main__":
    sys.exit(main())
