"""Exports every reported value, and the trainer's own measurements, to Prometheus."""

import contextlib
import socket
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from prometheus_client import start_http_server

from kubetrain.api import metrics
from kubetrain.api.metrics import MetricInfo, Sample, registry_of
from kubetrain.extensions.extension import PRIORITY_READER, Extension
from kubetrain.extensions.memory import resident_bytes
from kubetrain.reporting import Pace
from kubetrain.session.link import AgentLink

if TYPE_CHECKING:
    from kubetrain.training.trainer import Trainer

_Reading = tuple[MetricInfo, list[str], float | None]


class Prometheus(Extension):
    """In a job the agent serves these at /metrics. From Python, give a `port` and rank 0 serves its own.

    A scrape reads a copy that training left behind, so it never makes training wait.
    """

    priority = PRIORITY_READER - 1

    def __init__(self, port: int | None = None, host: str = "127.0.0.1") -> None:
        self._port, self._host = port, host
        self._pace: Pace | None = None
        self._server: Any = None
        self._samples: list[Sample] = []

    def initialize(self, trainer: "Trainer") -> None:
        agent = AgentLink.current
        if trainer.rank == 0 and self._port is not None:
            job = (agent.namespace, agent.name) if agent else ("", type(trainer.task).__name__)
            self._server, _ = start_http_server(self._port, self._host, registry_of(*job, lambda: self._samples))
        if agent or self._server:
            self._pace = Pace(0.5)
            self._refresh(trainer)

    def __call__(self, trainer: "Trainer") -> None:
        if self._pace and self._pace.is_due():
            self._refresh(trainer)

    def finalize(self, trainer: "Trainer") -> None:
        if self._pace:
            self._refresh(trainer)
        if self._server:
            with contextlib.suppress(OSError):  # Wakes the server, which would look up only after half a second.
                self._server.socket.shutdown(socket.SHUT_RDWR)
            self._server.shutdown()
            self._server.server_close()
        self._pace = self._server = None

    def _refresh(self, trainer: "Trainer") -> None:
        readings = [*_of_rank(trainer), *(() if trainer.rank else _of_job(trainer))]
        self._samples = [(info.name, labels, value) for info, labels, value in readings if value is not None]
        if AgentLink.current:
            AgentLink.current.send_metrics(self._samples)


def _of_job(trainer: "Trainer") -> Iterator[_Reading]:
    run, meter = trainer._run, trainer._run.meter
    yield from ((metrics.VALUE, [name], value) for name, value in run.headline().items())
    yield metrics.ITERATIONS, [], trainer.iteration
    yield metrics.SKIPPED, [], run.skipped
    yield metrics.SAMPLES, [], meter.samples
    yield metrics.PLANNED, [], run.total
    yield metrics.ETA, [], run.eta_seconds()
    yield metrics.CHECKPOINTS, [], meter.saves
    yield metrics.CHECKPOINT_FAILURES, [], meter.failed_saves
    yield metrics.CHECKPOINT_TIME, [], meter.saved_at
    yield metrics.CHECKPOINT_DURATION, [], meter.last_save_seconds
    yield metrics.CHECKPOINT_PAUSE, [], meter.last_pause_seconds


def _of_rank(trainer: "Trainer") -> Iterator[_Reading]:
    meter, rank = trainer._run.meter, [str(trainer.rank)]
    yield metrics.RANK_ITERATIONS, rank, meter.iterations
    yield metrics.RANK_BUSY, rank, meter.data_seconds + meter.update_seconds
    yield metrics.RANK_DATA_WAIT, rank, meter.data_seconds
    yield metrics.HOST_MEMORY, rank, resident_bytes()
    if trainer.device.type == "cuda":
        devices = trainer.strategy.world.devices
        yield metrics.GPU_MEMORY, [*rank, "allocated"], sum(map(torch.cuda.memory_allocated, devices))
        yield metrics.GPU_MEMORY, [*rank, "reserved"], sum(map(torch.cuda.memory_reserved, devices))
