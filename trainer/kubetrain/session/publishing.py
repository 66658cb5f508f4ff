"""What a session says of itself: heartbeats for the job's status and for status.json, and samples for Prometheus."""

import logging
from bdb import BdbQuit
from collections.abc import Iterator
from dataclasses import replace

import torch

from kubetrain.api import heartbeat as api
from kubetrain.api import metrics
from kubetrain.api.enums import TrainerState
from kubetrain.api.faults import fault_from
from kubetrain.api.metrics import MetricInfo, Sample, registry_of
from kubetrain.distributed.world import World
from kubetrain.reporting import resident_bytes
from kubetrain.session.link import AgentLink
from kubetrain.session.output import Output
from kubetrain.session.progress import RunProgress

_Reading = tuple[MetricInfo, list[str], float | None]


class Publisher(logging.Filter):
    """As a filter of the `kubetrain` logger, it remembers the last warnings for the status."""

    def __init__(self, world: World, progress: RunProgress, name: str) -> None:
        """`name` labels the metrics, outside a job."""
        super().__init__()
        self._world, self._progress, self._link = world, progress, AgentLink.current
        self._warnings: list[str] = []
        self._samples: list[Sample] = []
        self._has_published = False
        job = (self._link.namespace, self._link.name) if self._link else ("", name)
        self.registry = registry_of(*job, lambda: self._samples)

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno == logging.WARNING and (text := record.getMessage()[: api.MAX_WARNING]) not in self._warnings:
            self._warnings = [*self._warnings, text][-api.MAX_WARNINGS :]
        return True

    def status(
        self, output: Output | None, state: TrainerState = TrainerState.RUNNING, fault: api.Fault | None = None
    ) -> None:
        self._has_published, progress = True, self._progress
        beat = api.Heartbeat(state=state, fault=fault, resumed=progress.meter.resumed)
        if self._world.rank == 0:
            iteration, epoch, _, _ = progress.position
            beat = replace(
                beat,
                progress=api.Progress(
                    iteration=iteration, iterations=progress.total, epoch=epoch, eta_seconds=progress.eta_seconds
                ),
                metrics={name: f"{value:.6g}" for name, value in progress.headline.items()},
                training_seconds=round(max(progress.counts.elapsed - progress.paused, 0), 3),
                saving_seconds=round(progress.meter.pause_seconds, 3),
                checkpoint=progress.checkpoint,
                unprotected_iterations=progress.unprotected_iterations if state is TrainerState.RUNNING else None,
                warnings=self._warnings,
            )
        if self._link:
            self._link.send_heartbeat(beat)
        if output and self._world.rank == 0:
            output.show_status(replace(beat, ledger=self._link.ledger) if self._link else beat)

    def warnings(self, output: Output | None) -> None:
        """Show them while the run waits, which may be before it knows how far it is."""
        if self._has_published:
            self.status(output)
        elif self._link:
            self._link.send_heartbeat(api.Heartbeat(warnings=self._warnings))

    def last_word(self, output: Output | None, error: BaseException | None) -> None:
        """A run that was refused before its first status leaves the output's as it was."""
        if self._has_published:
            is_wanted = isinstance(error, KeyboardInterrupt | BdbQuit)
            fault = fault_from(error, self._world.rank) if error and not is_wanted else None
            has_finished = self._progress.finished and not error
            self.status(output, TrainerState.FINISHED if has_finished else TrainerState.INTERRUPTED, fault)

    def metrics(self) -> None:
        """A scrape reads the copy that this leaves behind, so it never makes training wait."""
        readings = [*self._of_rank(), *(() if self._world.rank else self._of_job())]
        self._samples = [(info.name, labels, value) for info, labels, value in readings if value is not None]
        if self._link:
            self._link.send_metrics(self._samples)

    def _of_job(self) -> Iterator[_Reading]:
        progress, meter = self._progress, self._progress.meter
        yield from ((metrics.VALUE, [name], value) for name, value in progress.headline.items())
        yield metrics.ITERATIONS, [], progress.position.iteration
        yield metrics.SKIPPED, [], progress.skipped
        yield metrics.SAMPLES, [], meter.samples
        yield metrics.PLANNED, [], progress.total
        yield metrics.ETA, [], progress.eta_seconds
        yield metrics.CHECKPOINTS, [], meter.saves
        yield metrics.CHECKPOINT_FAILURES, [], meter.failed_saves
        yield metrics.CHECKPOINT_TIME, [], meter.safe_at
        yield metrics.CHECKPOINT_DURATION, [], meter.last_save_seconds
        yield metrics.CHECKPOINT_PAUSE, [], meter.last_pause_seconds
        yield metrics.UNPROTECTED, [], 0 if progress.finished else progress.unprotected_iterations

    def _of_rank(self) -> Iterator[_Reading]:
        meter, rank, devices = self._progress.meter, [str(self._world.rank)], self._world.devices
        yield metrics.RANK_ITERATIONS, rank, meter.iterations
        yield metrics.RANK_BUSY, rank, meter.data_seconds + meter.update_seconds
        yield metrics.RANK_DATA_WAIT, rank, meter.data_seconds
        yield metrics.HOST_MEMORY, rank, resident_bytes()
        yield metrics.SNAPSHOT_MEMORY, rank, meter.snapshot_bytes
        if devices[0].type == "cuda":
            yield metrics.GPU_MEMORY, [*rank, "allocated"], sum(map(torch.cuda.memory_allocated, devices))
            yield metrics.GPU_MEMORY, [*rank, "reserved"], sum(map(torch.cuda.memory_reserved, devices))
