"""What the three scripts share: a small GPT, its data, and the pipes by which the benchmark leads."""

import os
import time
from pathlib import Path

import torch
from torch import nn

FOLDER, RANK = Path(os.environ["KUBETRAIN_OUTPUT"]), os.environ["RANK"]
IS_RIVAL = "KUBETRAIN_LINK" not in os.environ
SAVES = IS_RIVAL and "SAVES" in os.environ
"""Whether the script keeps checkpoints of its own, every 100 steps."""
WORDS, WIDTH, LAYERS, HEADS, CONTEXT, BATCH_SIZE, STEPS = 96, 128, 4, 4, 128, 16, 1000
TOKENS = torch.randint(WORDS, (2 * BATCH_SIZE * STEPS, CONTEXT), generator=torch.Generator().manual_seed(0))


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        block = nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, 0.0, batch_first=True, norm_first=True)
        self.blocks = nn.TransformerEncoder(block, LAYERS, enable_nested_tensor=False)

    def forward(self, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        logits = self.head(self.blocks(self.embedding(tokens), mask, is_causal=True))
        return nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())


def note(step):
    if RANK == "0":
        with (FOLDER / "steps").open("a") as steps:
            steps.write(f"{step} {os.getpid()} {time.monotonic()}\n")
    if (turn := FOLDER / f"turn-{RANK}").exists():
        turn.read_bytes()  # A named pipe, which the benchmark opens when it is this script's turn again.
