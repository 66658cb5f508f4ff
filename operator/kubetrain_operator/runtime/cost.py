"""Counts the GPU time that jobs hold and use well, in totals that outlive them."""

import asyncio
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector

from kubetrain.api.enums import DeviceType
from kubetrain.api.goodput import seconds_by_activity
from kubetrain_operator.model.job import TrainingJob
from kubetrain_operator.model.metrics import GOODPUT_GPU_SECONDS, GPU_SECONDS
from kubetrain_operator.runtime.cache import Cache

_TICK = 2.0
_KEPT_SECONDS = 86400  # Users choose their labels' values, so a total with no job cannot stay for ever.


@dataclass
class _Total:
    held: float = 0.0
    trained: float = 0.0
    seen_at: float = 0.0


@dataclass
class _Reading:
    time: float
    gpus: int
    trained: float  # The most so far, so that work which is lost and done again counts once.
    spare: float = 0.0  # GPU-seconds that were counted as held, and not yet as trained.


class CostMeter(Collector):
    """A new leader counts from 0, and only what happens from then on. Prometheus takes that as any other reset."""

    def __init__(self, labels: Sequence[str]) -> None:
        self._labels = labels
        self._totals: dict[tuple[str, ...], _Total] = {}
        self._readings: dict[str, _Reading] = {}

    async def run(self, cache: Cache) -> None:
        while True:
            self.read(cache, time.time())
            await asyncio.sleep(_TICK)

    def read(self, cache: Cache, now: float) -> None:
        jobs = [job for job in cache.jobs.values() if job.spec.device_type == DeviceType.GPU]
        self._readings = {job.uid: self._count(job, cache, now) for job in jobs}
        self._totals = {key: total for key, total in self._totals.items() if now - total.seen_at < _KEPT_SECONDS}

    def _count(self, job: TrainingJob, cache: Cache, now: float) -> _Reading:
        gpus = job.spec.device_count * sum(bool(pod.node) and pod.live for pod in cache.pods_of(job))
        trained = seconds_by_activity(job.spec, job.status, now)["training"]
        last = self._readings.get(job.uid) or _Reading(now, gpus, trained)
        total = self._totals.setdefault((job.namespace, *(job.labels.get(key, "") for key in self._labels)), _Total())
        held = last.gpus * max(now - last.time, 0)
        gang = job.status.gang
        size = ((job.status.replicas or 0) if gang.flexible else gang.replicas) * job.spec.device_count if gang else 0
        # The first heartbeat that a new leader hears also has the training from before its time.
        used = min(size * max(trained - last.trained, 0), last.spare + held)
        total.held, total.trained, total.seen_at = total.held + held, total.trained + used, now
        return _Reading(now, gpus, max(trained, last.trained), last.spare + held - used)

    def collect(self) -> Iterator[Metric]:
        names = ["namespace", *(f"label_{re.sub('[^A-Za-z0-9_]', '_', key)}" for key in self._labels)]
        held, trained = (
            CounterMetricFamily(info.name, info.description, labels=names)
            for info in (GPU_SECONDS, GOODPUT_GPU_SECONDS)
        )
        for key, total in self._totals.items():
            held.add_metric(key, total.held)
            trained.add_metric(key, total.trained)
        yield from (held, trained)
