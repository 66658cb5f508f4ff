"""The jobs whose outputs are stored."""

import json
import shutil
from pathlib import Path

from tests.support.processes import ENVIRONMENT, kubetrain

HERE = Path(__file__).parent
OUTPUTS = HERE / "outputs"
JOBS = {
    # The name: how it was interrupted, and what sets it apart.
    "ddp": ("signal", {"strategy": "ddp", "params": {"size": 36}}),
    "fsdp": ("signal", {"strategy": "fsdp", "params": {"size": 36}}),
    "rescue": ("error", {"strategy": "ddp", "params": {"size": 36}}),
    "stream": ("signal", {"strategy": "ddp"}),
    "large-dataset": ("signal", {"strategy": "ddp", "params": {"size": 70_000}}),
}
STOPPED_AT, ITERATIONS = 7, 14


def run_job(name, folder, interruption="", env=ENVIRONMENT):
    """Its output is `folder/output`."""
    # With these two, torch takes the same instructions on every x86-64 processor, and most give the same bits.
    variables = {"ATEN_CPU_CAPABILITY": "default", "MKL_CBWR": "COMPATIBLE", "INTERRUPTION": interruption}
    spec = {
        "task": "tasks:Stored",
        "replicas": 2,
        "batchSize": 8,
        "microBatchSize": 2,
        "iterations": ITERATIONS,
        "output": "output",
        "plugins": [{"type": "tasks:Interruption"}],
        "extensions": [{"type": "WeightAverage", "options": {"decay": 0.5}}],
        "failurePolicy": {"maxRestarts": 0},
        "env": [{"name": name, "value": value} for name, value in variables.items()],
    }
    job = {"apiVersion": "kubetrain.dev/v1alpha1", "kind": "TrainingJob", "metadata": {"name": name}}
    folder.mkdir(exist_ok=True)
    shutil.copy(HERE / "tasks.py", folder)
    (folder / "job.yaml").write_text(json.dumps(job | {"spec": spec | JOBS[name][1]}))
    return kubetrain("run", cwd=folder, env=env)
