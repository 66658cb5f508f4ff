"""Runs torch's profiler over a few iterations."""

import shutil
import tempfile

import torch

from kubetrain.api.errors import MisconfigurationException
from kubetrain.extensions.needs import output_for, warning_of
from kubetrain.training.extension import PRIORITY_READER, Extension
from kubetrain.training.trainer import Trainer


class Profiler(Extension):
    """Traces `iterations` iterations from number `start` on, into profile/rank-N.json, which Perfetto opens."""

    priority = PRIORITY_READER - 2

    def __init__(self, start: int = 10, iterations: int = 5, ranks: tuple[int, ...] = (0,)) -> None:
        if min(start, iterations) < 1:
            raise MisconfigurationException("Profiler needs a start and a number of iterations of 1 or more.")
        self._window, self._ranks = range(start, start + iterations), ranks
        self._profile: torch.profiler.profile | None = None

    def initialize(self, trainer: Trainer) -> None:
        output_for(self, trainer)
        if not trainer.progress.finished:
            self(trainer)

    def __call__(self, trainer: Trainer) -> None:
        if trainer.iteration + 1 not in self._window:
            self.finalize(trainer)
        elif self._profile is None and trainer.rank in self._ranks:
            self._profile = torch.profiler.profile(record_shapes=True, acc_events=True)
            self._profile.start()

    def finalize(self, trainer: Trainer) -> None:
        profile, self._profile = self._profile, None
        if profile:
            profile.stop()
            name, output = f"profile/rank-{trainer.rank}.json", output_for(self, trainer)
            # By way of a local file, as torch does not raise if it cannot write the trace.
            with warning_of(f"{name} is lost"), tempfile.TemporaryDirectory() as folder:
                profile.export_chrome_trace(trace := f"{folder}/trace.json")
                with output.replacing(name) as draft:
                    shutil.copyfile(trace, draft)
