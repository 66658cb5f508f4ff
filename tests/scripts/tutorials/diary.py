"""How the scripts beside this tell a test where they are. The test can hold them back, so that it is never too late."""

import os
import signal
import time
from pathlib import Path

from safetensors.torch import save_file

FOLDER, RANK = Path(os.environ["KUBETRAIN_OUTPUT"]), os.environ.get("RANK", "0")

# Python writes the number of each signal that it handles to this file.
signal.set_wakeup_fd(os.open(FOLDER / "signals", os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK))


def note(step):
    with (FOLDER / "diary").open("a") as diary:
        diary.write(f"{RANK} {os.getpid()} {os.getppid()} {step} {time.time()}\n")
    while (FOLDER / f"hold-{step}").exists():
        time.sleep(0.01)


def keep(weights):
    if RANK == "0":
        save_file({name: each.clone() for name, each in weights.items()}, FOLDER / "model.safetensors")
