"""Reads a worker's Python stack from outside, and tells from it what the worker is doing."""

import contextlib
import faulthandler
import os
import re
import signal
import time
from collections.abc import Mapping
from pathlib import Path

_SIGNAL = signal.SIGURG  # Ignored by a process that has not registered it yet, and seldom anyone else's.
_ANSWER_SECONDS = 1.0
_COMPILING = re.compile(
    r"/torch/_(dynamo|inductor)/(?!eval_frame|output_code|utils|external_utils|cudagraph)"
    r"|/torch/utils/cpp_extension|/triton/compiler/"
)


def offer_stack(path: Path) -> None:
    """In the worker. This answers even while the interpreter's lock is held."""
    faulthandler.register(_SIGNAL, os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), all_threads=True)


def stacks_of(files: Mapping[int, Path]) -> dict[int, list[str]]:
    """By process id, the main thread's frames, innermost first. A stopped process is woken, to answer."""
    for pid, path in files.items():
        with contextlib.suppress(OSError):
            os.truncate(path, 0)
            os.kill(pid, _SIGNAL)
            os.kill(pid, signal.SIGCONT)
    deadline, texts = time.monotonic() + _ANSWER_SECONDS, dict[int, str]()
    while True:
        time.sleep(0.02)
        earlier = texts
        texts = {pid: path.read_text(errors="replace") if path.exists() else "" for pid, path in files.items()}
        if (texts == earlier and all(texts.values())) or time.monotonic() > deadline:
            # The main thread is listed last.
            return {pid: text.strip().rpartition("\n\n")[2].splitlines()[1:] for pid, text in texts.items()}


def is_compiling(stack: list[str]) -> bool:
    return any(_COMPILING.search(frame) for frame in stack)
