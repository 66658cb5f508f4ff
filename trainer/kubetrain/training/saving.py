"""Saves checkpoints in the background. Training waits only for a copy of its state."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from threading import Thread
from typing import Any

from kubetrain.api.link import pulse
from kubetrain.extensions.log import LOG_FILE
from kubetrain.session.link import AgentLink
from kubetrain.state import tree
from kubetrain.state.manifest import Manifest
from kubetrain.state.shelf import Shelf
from kubetrain.state.staging import Share, Stage, room_for, shares_of
from kubetrain.state.writing import write_checkpoint
from kubetrain.training.assembly import Assembly
from kubetrain.training.capture import replicated_keys
from kubetrain.training.output import Output
from kubetrain.training.run import Run

_RETRY_PAUSES = (1.0, 4.0)
_POLL_SECONDS = 0.05

log = logging.getLogger("kubetrain")


class Saver:
    def __init__(
        self, output: Output, parts: Assembly, run: Run, capture: Callable[[], dict[str, Any]], keep: int
    ) -> None:
        self._output, self._parts, self._run, self._capture, self._keep = output, parts, run, capture, keep
        self._world, self._shelf = parts.strategy.world, Shelf(output.storage)
        self._stage = Stage(self._world.device)
        self._pending: Future[None] | None = None
        self._is_committing = False
        self.damaged: set[int] = set()
        run.meter.saved_at = time.time()

    @pulse.slow()
    def rehearse(self) -> None:
        """Find out now, and not at the first save, whether the state can be saved and whether its copy fits."""
        if self._pending is None and self._run.saved_at != self._run.position.iteration:
            self._start(partial(self._stage.reserve, room_for(self._shares()[1])))

    @pulse.slow()
    def save(self) -> None:
        """If the storage fails, training goes on with a warning: the next save may do better."""
        write = self._staged()

        def write_or_warn() -> None:
            try:
                write()
            except OSError as error:
                self._run.meter.failed_saves += 1
                if self._world.rank == 0:
                    log.warning(f"A checkpoint could not be saved, and training goes on without it: {error}")

        self._start(write_or_warn)

    def save_and_wait(self) -> None:
        """For the last checkpoint. A failure reaches all ranks alike, so they try again together."""
        write = self._staged()
        for pause in _RETRY_PAUSES:
            try:
                return write()
            except OSError as error:
                log.info(f"The checkpoint could not be saved, and is tried again: {error}")
                time.sleep(pause)
        return write()

    def wait(self) -> None:
        """Wait for the save in the background, unless it needs ranks that are lost.

        It might then never end: gloo can overlook a send that was under way when its peer died.
        """
        pending, self._pending = self._pending, None
        if pending:
            while not wait([pending], _POLL_SECONDS).done:
                is_cut_off = self._world.size > 1 and AgentLink.current and AgentLink.current.is_broken_off
                if is_cut_off and not self._is_committing:
                    raise RuntimeError("The round was broken off before its checkpoint was whole.")
            pending.result()

    def check(self) -> None:
        """Raise what went wrong in the background, without waiting."""
        if self._pending and self._pending.done():
            self.wait()

    def _shares(self) -> tuple[dict[str, Any], list[Share]]:
        state, tensors = tree.split(self._capture())
        return state, shares_of(tensors, replicated_keys(self._parts.task, state), self._world.rank, self._world.size)

    def _staged(self) -> Callable[[], None]:
        started, meter = time.monotonic(), self._run.meter
        self.wait()  # There is one buffer, which bounds memory however often the trigger fires.
        state, shares = self._shares()
        staged, iteration = self._stage.copy(shares), self._run.position.iteration
        group, self._run.save_begun_at = self._world.background_group, iteration
        taken_at = time.time()
        self._note_pause(time.monotonic() - started)

        def write() -> None:
            folder, storage, rank = self._shelf.folder(iteration), self._output.storage, self._world.rank
            write_checkpoint(
                storage, folder, staged, self._commit, iteration=iteration, state=state, rank=rank, group=group
            )
            self._run.saved_at, self._run.checkpoint = iteration, self._shelf.location(iteration)
            meter.saves, meter.saved_at, meter.last_save_seconds = meter.saves + 1, taken_at, time.monotonic() - started

        return write

    def _note_pause(self, seconds: float) -> None:
        self._run.paused += seconds
        self._run.meter.pause_seconds += seconds
        self._run.meter.last_pause_seconds = seconds

    def _commit(self, manifest: Manifest) -> None:
        self._is_committing = True
        try:
            self._output.confirm()
            self._output.storage.publish(LOG_FILE)
            self._shelf.commit(manifest)
        finally:
            self._is_committing = False
        self.damaged.discard(manifest.iteration)
        try:
            self._shelf.tidy(manifest, self._keep, self.damaged)
        except OSError as error:
            log.warning(f"Old checkpoints could not be deleted: {error}")

    def _start(self, work: Callable[[], None]) -> None:
        pending = self._pending = Future[None]()

        def run() -> None:
            try:
                work()
                pending.set_result(None)
            except BaseException as error:
                pending.set_exception(error)

        Thread(target=run, name="checkpoint", daemon=True).start()
