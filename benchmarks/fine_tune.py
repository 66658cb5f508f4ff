"""An epoch of LoRA on SmolLM2-135M-Instruct: `FineTune` beside TRL's SFTTrainer in several settings.

    python benchmarks/fine_tune.py

Each runs in a process of its own, in fp32, on the same chats of verses, with the loss on the answers alone. Our time
is that of `fit()`, which also reads the weights and tokenises. TRL's is that of `train()`, which comes after both.
On a CPU kubetrain has glibc keep its heap between iterations, so TRL is given that too.
Exits 1 unless ours takes at most 0.9 of the fastest's time, and no more memory than that one.
"""

import contextlib
import json
import multiprocessing
import random
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from kubetrain.cli.table import print_table
from kubetrain.examples.downloads import cached, fetch_bible

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATS, LENGTH, RANK = 48, 768, 16
PADDED = {"per_device_train_batch_size": 4, "train_sampling_strategy": "group_by_length"}
PACKED = {"per_device_train_batch_size": 1, "packing": True}
OF_TRL = {
    "packed": (PACKED, False),
    "packed, heap kept": (PACKED, True),
    "padded by length, heap kept": (PADDED, True),
}
# The model's own template does not mark its answers, which TRL needs.
MARKING = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{% if message.role == 'assistant' %}"
    "{% generation %}{{ message.content }}<|im_end|>\n{% endgeneration %}{% else %}{{ message.content }}<|im_end|>\n"
    "{% endif %}{% endfor %}"
)


def chats() -> list[dict[str, Any]]:
    fetch_bible()
    words, draw = cached("kjv.txt").read_text().split(), random.Random(0)

    def passage() -> str:
        start = draw.randrange(len(words) - 200)
        return " ".join(words[start : start + draw.randint(10, 110)])

    return [
        {"messages": [{"role": role, "content": passage()} for role in ("user", "assistant")]} for _ in range(CHATS)
    ]


def measured(train: Any) -> tuple[float, int]:
    started = time.monotonic()
    train()
    return time.monotonic() - started, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def ours(data: Path) -> tuple[float, int]:
    import kubetrain as kt
    from kubetrain.huggingface import FineTune

    params = {
        "model": MODEL,
        "data": str(data),
        "length": LENGTH,
        "lora": RANK,
        "held_out": 0,
        "chat_template": MARKING,
    }
    return measured(kt.Trainer(FineTune, params=params, batch_size=1, epochs=1, gradient_clip={"value": 1.0}).fit)


def theirs(data: Path, settings: dict[str, Any], keeps_heap: bool) -> tuple[float, int]:
    import datasets
    import peft
    import transformers
    import trl

    from kubetrain.training.heap import heap_kept

    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True}
    fast = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "model_init_kwargs": {"dtype": "float32"}}
    config = trl.SFTConfig(
        data.parent, num_train_epochs=1, max_length=LENGTH, assistant_only_loss=True, **quiet | fast | settings
    )
    trainer = trl.SFTTrainer(
        MODEL,
        config,
        train_dataset=datasets.Dataset.from_list([json.loads(each) for each in data.read_text().splitlines()]),
        processing_class=transformers.AutoTokenizer.from_pretrained(MODEL, chat_template=MARKING),
        peft_config=peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    with heap_kept() if keeps_heap else contextlib.nullcontext():
        return measured(trainer.train)


def alone(function: Any, *args: Any) -> tuple[float, int]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *args).result()


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        (data := Path(folder, "chats.jsonl")).write_text("".join(json.dumps(each) + "\n" for each in chats()))
        seconds, memory = alone(ours, data)
        found = {name: alone(theirs, data, *settings) for name, settings in OF_TRL.items()}
    rows = [
        ("Trainer", "Seconds", "Peak GB", "Our time", "Our memory"),
        ("FineTune", f"{seconds:.1f}", f"{memory / 1e9:.2f}", "", ""),
    ]
    for name, (time_taken, peak) in found.items():
        rows.append(
            (
                f"TRL, {name}",
                f"{time_taken:.1f}",
                f"{peak / 1e9:.2f}",
                f"{seconds / time_taken:.2f}",
                f"{memory / peak:.2f}",
            )
        )
    print_table(rows)
    fastest, its_memory = min(found.values())
    return int(seconds > 0.9 * fastest or memory > its_memory)


if __name__ == "__main__":
    sys.exit(main())
