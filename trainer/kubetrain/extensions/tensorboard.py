"""Writes reported values for TensorBoard."""

import io
import time
import uuid
from typing import Any

from kubetrain.extensions.needs import output_for, publish_at_the_end, require_package, warning_of
from kubetrain.reporting import Pace
from kubetrain.training.extension import PRIORITY_READER, Extension
from kubetrain.training.trainer import Trainer


class TensorBoard(Extension):
    """Scalars in the output's tensorboard/. A resume hides the steps that it does again."""

    priority = PRIORITY_READER - 1

    def __init__(self) -> None:
        require_package(self, "tensorboard")
        self._file: str | None = None
        self._pace = Pace(60.0)
        self._step = 0
        self._written: list[str] = []

    def initialize(self, trainer: Trainer) -> None:
        self._output = output_for(self, trainer)
        if trainer.rank == 0 and not trainer.progress.finished:
            # TensorBoard reads the files in the order of their names.
            self._file = f"tensorboard/events.out.tfevents.{time.time():.6f}.{uuid.uuid4().hex[:8]}"
            self._add(file_version="brain.Event:2")
            self._add(step=trainer.iteration + 1, session_log={"status": "START"})

    def __call__(self, trainer: Trainer) -> None:
        if self._file:
            self._write(trainer)
            if self._pace.is_due():
                with warning_of("TensorBoard's values are kept, and written later"):
                    self._output.publish(self._file)

    def finalize(self, trainer: Trainer) -> None:
        if file := self._file:
            if trainer.progress.finished:
                self._write(trainer)  # The final evaluation comes after the last call.
            self._file = None
            publish_at_the_end(self._output, file, has_finished=trainer.progress.finished)

    def state_dict(self) -> dict[str, Any]:
        return {"step": self._step, "written": self._written}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._step, self._written = state["step"], state["written"]

    def _write(self, trainer: Trainer) -> None:
        done = set(self._written) if self._step == trainer.iteration else set()
        values = [{"tag": name, "simple_value": each} for name, each in trainer.observation.items() if name not in done]
        if values:
            self._add(step=trainer.iteration, summary={"value": values})
        self._step, self._written = trainer.iteration, list(trainer.observation)

    def _add(self, **fields: Any) -> None:
        """Not through a SummaryWriter, whose thread ends for good at the first write that fails."""
        from tensorboard.compat.proto.event_pb2 import Event  # type: ignore[import-untyped]
        from tensorboard.summary.writer.record_writer import RecordWriter  # type: ignore[import-untyped]

        RecordWriter(record := io.BytesIO()).write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._output.append(self._file, record.getvalue())
