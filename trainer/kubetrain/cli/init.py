"""`kubetrain init`: a job file, with a task or with data, that runs as it is."""

import itertools
import json
import re
import shlex
from pathlib import Path

from kubetrain.api.errors import MisconfigurationException
from kubetrain.api.names import API_VERSION, KIND

_TASK = '''\
"""A small classifier that learns to tell three spirals apart. Replace its model and its data with your own."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import kubetrain as kt


def spirals(count: int, seed: int) -> TensorDataset:
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(3, (count,), generator=generator)
    radius = 0.1 + torch.rand(count, generator=generator)
    angle = 2.1 * labels + 4 * radius + 0.2 * torch.randn(count, generator=generator)
    return TensorDataset(torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1), labels)


class Classifier(kt.Task):
    def __init__(self, lr: float = 0.01, width: int = 64):  # From `params` in job.yaml.
        super().__init__()
        self.lr = lr
        self.net = nn.Sequential(nn.Linear(2, width), nn.ReLU(), nn.Linear(width, 3))

    def train_data(self):  # A whole Dataset: the trainer shuffles, batches and shards it.
        return spirals(4096, seed=0)

    def val_data(self):
        return spirals(512, seed=1)

    def forward(self, points):  # What `predict` gives.
        return self.net(points)

    def compute_loss(self, batch):  # Also used to evaluate.
        points, labels = batch
        logits = self(points)
        kt.report(accuracy=(logits.argmax(-1) == labels).float().mean())
        return F.cross_entropy(logits, labels)

    def make_optimizer(self):
        return torch.optim.AdamW(self.parameters(), self.lr)
'''

_HEAD = """\
# `kubetrain run` trains this here. `kubetrain submit` ships this folder to your cluster, and trains it there.
apiVersion: {api_version}
kind: {kind}
metadata:
  name: {name}
spec:
"""
_JOB = """\
  task: task:Classifier   # module:Class
  params:
    lr: 0.01
  replicas: 1             # Pods. Several need a ReadWriteMany claim or s3:// for the output.
  accelerator: cpu        # Or gpu.
  devices: 1              # In each pod. On cpu, worker processes.
  batchSize: 64           # Over all pods and devices, however many there are.
  epochs: 10
  output: runs/{folder}   # `submit` puts this on the claim "runs", and creates that if the cluster can.
"""
_FINE_TUNE_JOB = """\
  task: kubetrain.huggingface:FineTune
  params:
    model: HuggingFaceTB/SmolLM2-135M-Instruct   # On the Hub, or a folder.
    data: chats/*.jsonl   # Rows of messages, of text, or of prompt and completion.
    length: 256           # Tokens in a packed row. For real chats, 2048 or more.
    lora: 16              # The adapter's rank. With 0, all weights train.
    lr: 0.001
  replicas: 1             # Pods. Several need a ReadWriteMany claim or s3:// for the output.
  accelerator: cpu        # Or gpu, with `precision: bf16`. For a large model, add `strategy: fsdp`.
  devices: 1              # In each pod. On cpu, worker processes.
  resources:
    requests: {{cpu: "1", memory: 3Gi}}
  batchSize: 2            # Packed rows, over all pods and devices.
  microBatchSize: 1       # How many of them a device takes at once.
  epochs: 3
  gradientClip: {{value: 1.0}}
  output: runs/{folder}   # The adapter ends up in export/ there.
"""
_ANSWERS = {"What is {a} plus {b}?": "{a} plus {b} be {sum}", "Which is more, {a} or {b}?": "{most} be more"}


def _chats() -> str:
    """A pirate's sums, so that a short run shows in the answers."""
    lines = []
    for a, b in itertools.combinations(range(1, 10), 2):
        for question, answer in _ANSWERS.items():
            values = {"a": a, "b": b, "sum": a + b, "most": b}
            turns = {"user": question.format(**values), "assistant": f"Arr! {answer.format(**values)}, matey!"}
            lines.append(json.dumps({"messages": [{"role": role, "content": said} for role, said in turns.items()]}))
    return "\n".join(lines) + "\n"


def init(folder: Path, template: str) -> int:
    name = re.sub(r"[^a-z0-9]+", "-", folder.resolve().name.lower())[:40].strip("-") or "job"
    # Quoted where YAML would read a number, a date or a boolean.
    is_plain = name[0].isalpha() and name not in ("y", "n", "yes", "no", "on", "off", "true", "false", "null")
    job, others = (
        (_JOB, {"task.py": _TASK}) if template == "task" else (_FINE_TUNE_JOB, {"chats/pirate.jsonl": _chats()})
    )
    job = (_HEAD + job).format(api_version=API_VERSION, kind=KIND, name=name if is_plain else f'"{name}"', folder=name)
    files = {folder / file: text for file, text in others.items()} | {folder / "job.yaml": job}
    if taken := [str(path) for path in files if path.exists() or path.is_symlink()]:
        raise MisconfigurationException(
            f"init would overwrite {' and '.join(taken)}. Name a new folder: kubetrain init FOLDER"
        )
    if not (folder / ".gitignore").exists():
        files[folder / ".gitignore"] = "/runs/\n__pycache__/\n"
    for path, text in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    print(f"Wrote {', '.join(map(str, files))}. Next:\n")
    if folder.resolve() != Path.cwd():
        print(f"  cd {shlex.quote(str(folder))}")
    print("  kubetrain run      # train on this machine\n  kubetrain submit   # train on your cluster")
    return 0
