"""Exports every reported value to Prometheus."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from prometheus_client import CollectorRegistry, generate_latest, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from kubetrain.extensions import outlet
from kubetrain.extensions.extension import PRIORITY_READER, Extension
from kubetrain.extensions.pace import Pace

if TYPE_CHECKING:
    from kubetrain.training.trainer import Trainer

_LABELS = ["namespace", "trainingjob"]


class Prometheus(Extension):
    """In a job the agent serves these at /metrics. From Python, give a `port` and rank 0 serves them itself.

    A scrape reads a copy that training left behind, so it never makes training wait.
    """

    priority = PRIORITY_READER - 1

    def __init__(self, port: int | None = None, host: str = "127.0.0.1") -> None:
        self._port, self._host = port, host
        self._pace: Pace | None = None
        self._server: Any = None
        self._families: list[Metric] = []

    def collect(self) -> Iterator[Metric]:
        return iter(self._families)

    def initialize(self, trainer: "Trainer") -> None:
        if trainer.rank == 0 and (outlet.current or self._port is not None):
            self._pace = Pace(0.5)
            self._registry = CollectorRegistry()
            self._registry.register(self)
            if self._port is not None:
                self._server, _ = start_http_server(self._port, self._host, self._registry)
            self._refresh(trainer)

    def __call__(self, trainer: "Trainer") -> None:
        if self._pace and self._pace.is_due():
            self._refresh(trainer)

    def finalize(self, trainer: "Trainer") -> None:
        if self._pace:
            self._refresh(trainer)
        if self._server:
            self._server.shutdown()
            self._server.server_close()
        self._pace = self._server = None

    def _refresh(self, trainer: "Trainer") -> None:
        agent = outlet.current
        job = [agent.namespace, agent.name] if agent else ["", type(trainer.task).__name__]
        values = GaugeMetricFamily(
            "kubetrain_metric", "The latest value reported under a name.", labels=[*_LABELS, "name"]
        )
        for name, value in trainer._run.headline().items():
            values.add_metric([*job, name], value)
        families: list[Metric] = [values]
        for name, description, count in (
            ("kubetrain_iterations", "Iterations completed.", trainer.iteration),
            ("kubetrain_skipped_iterations", "Iterations skipped as not finite.", trainer._run.skipped),
        ):
            families.append(counter := CounterMetricFamily(name, description, labels=_LABELS))
            counter.add_metric(job, count)
        self._families = families
        if agent:
            agent.send_metrics(generate_latest(self._registry))
