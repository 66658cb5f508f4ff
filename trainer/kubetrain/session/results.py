"""Writes a finished run's results: the model file, the task's export, and last the mark that says that both are whole.

All ranks wait together. The task's own export runs on rank 0. It may change the task, as a merge of adapters does, so a
process calls it only once. If it fails, the next process does it again from the checkpoint.
"""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from kubetrain.distributed.world import World
from kubetrain.session.output import Output
from kubetrain.state.export import EXPORT_FOLDER, begin_export, keep_export, raise_if_full, remove_unfinished_export
from kubetrain.state.lock import LockLost
from kubetrain.state.model_file import MODEL_FILE
from kubetrain.state.run_file import RunRecord, write_record


class Results:
    """All ranks call each method. The model file is written after `begin`."""

    def __init__(self, output: Output, world: World, iteration: int, record: RunRecord | None) -> None:
        """Only rank 0 needs the `record`."""
        self._record = record
        self._output, self._storage, self._iteration, self._is_first = output, output.storage, iteration, not world.rank
        # Only this group waits for as long as an export may take.
        self._write_surely = partial(output.write_surely, world=world.in_background)

    def begin(self) -> None:
        self._write_surely(MODEL_FILE, self._clear_earlier_try)

    def begin_export(self) -> Any:
        """Rank 0 gets the folder."""
        return self._write_surely(EXPORT_FOLDER, partial(begin_export, self._storage, self._iteration))

    def export(self, write: Callable[[Path], object]) -> None:
        folder = self.begin_export()
        try:
            try:
                if self._is_first:
                    write(folder)
                    raise_if_full(folder)
            except Exception:
                # Or an outage would use up the job's restarts. The other ranks join this wait from the one below.
                self._write_surely(EXPORT_FOLDER, self._storage.check)
                raise
            self._write_surely(EXPORT_FOLDER, partial(self._storage.publish, EXPORT_FOLDER))
        except BaseException:
            with contextlib.suppress(OSError, LockLost):  # Or else the next process does it.
                if self._is_first:
                    self._output.confirm()
                    remove_unfinished_export(self._storage)
            raise

    def mark_finished(self, observation: Mapping[str, float]) -> None:
        def mark() -> None:
            self._write_record(finished=True)
            self._output.checkpoints.mark_finished(self._iteration, observation)
            keep_export(self._storage)

        self._write_surely("the mark of the end", mark)

    def _clear_earlier_try(self) -> None:
        remove_unfinished_export(self._storage)
        self._output.checkpoints.mark_unfinished(self._iteration)
        self._write_record(finished=False)  # That of an earlier end must not vouch for the new model file.

    def _write_record(self, *, finished: bool) -> None:
        if self._record:
            write_record(self._storage, replace(self._record, finished=finished))
