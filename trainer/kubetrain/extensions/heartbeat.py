"""Tells the agent how the run is going, and keeps status.json up to date."""

import logging
from dataclasses import replace
from typing import TYPE_CHECKING

from kubetrain.api import heartbeat as api
from kubetrain.api.enums import TrainerState
from kubetrain.api.faults import fault_from
from kubetrain.extensions.extension import PRIORITY_READER, Extension
from kubetrain.reporting import Pace
from kubetrain.session.link import AgentLink

if TYPE_CHECKING:
    from kubetrain.training.trainer import Trainer

log = logging.getLogger("kubetrain")


class Warnings(logging.Filter):
    """Remembers the last warnings of the `kubetrain` logger, for the job's status."""

    def __init__(self) -> None:
        super().__init__()
        self.texts: list[str] = []

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno == logging.WARNING and (text := record.getMessage()[: api.MAX_WARNING]) not in self.texts:
            self.texts = [*self.texts, text][-api.MAX_WARNINGS :]
        return True


class Heartbeat(Extension):
    priority = PRIORITY_READER - 1

    def __init__(self) -> None:
        self.warnings = Warnings()
        self._pace: Pace | None = None

    def initialize(self, trainer: "Trainer") -> None:
        self._pace = Pace(0.2)
        self._publish(trainer, self._beat(trainer))

    def __call__(self, trainer: "Trainer") -> None:
        if self._pace and self._pace.is_due() and trainer.rank == 0:
            self._publish(trainer, self._beat(trainer))

    def last_word(self, trainer: "Trainer", error: BaseException | None) -> None:
        """Comes after every `finalize`, since any of them can still fail the run."""
        if self._pace:
            self._pace = None
            is_stop = trainer.state is TrainerState.INTERRUPTED and (not error or isinstance(error, KeyboardInterrupt))
            fault = fault_from(error, trainer.rank) if error and not is_stop else None
            state = TrainerState.INTERRUPTED if fault or is_stop else TrainerState.FINISHED
            self._publish(trainer, replace(self._beat(trainer), state=state, fault=fault))

    def _beat(self, trainer: "Trainer") -> api.Heartbeat:
        run = trainer._run
        if trainer.rank:
            return api.Heartbeat(state=TrainerState.RUNNING, resumed=run.resumed)
        return api.Heartbeat(
            state=TrainerState.RUNNING,
            resumed=run.resumed,
            progress=api.Progress(
                iteration=trainer.iteration,
                iterations=trainer.iterations,
                epoch=trainer.epoch,
                eta_seconds=run.eta_seconds(),
            ),
            metrics={name: f"{value:.6g}" for name, value in run.headline().items()},
            training_seconds=round(max(run.counts.elapsed - run.paused, 0), 3),
            saving_seconds=round(run.meter.pause_seconds, 3),
            checkpoint=run.checkpoint,
            warnings=self.warnings.texts,
        )

    def _publish(self, trainer: "Trainer", beat: api.Heartbeat) -> None:
        if AgentLink.current:
            AgentLink.current.send_heartbeat(beat)
        if trainer._output and trainer.rank == 0:
            trainer._output.show_status(replace(beat, ledger=AgentLink.current.ledger) if AgentLink.current else beat)
