"""Turns samples into Prometheus's text. The agent uses this too, so it does not import torch."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from prometheus_client import CollectorRegistry
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kubetrain.api.metrics import JOB_LABELS, TRAINER_METRICS

Sample = tuple[str, Sequence[str], float]
"""A metric's name, the values of its own labels, and its value."""


class _Samples(Collector):
    def __init__(self, job: Sequence[str], read: Callable[[], Iterable[Sample]]) -> None:
        self._job, self._read = job, read

    def collect(self) -> Iterator[Metric]:
        families: dict[str, CounterMetricFamily | GaugeMetricFamily] = {}
        for info in TRAINER_METRICS:
            kind = CounterMetricFamily if info.kind == "counter" else GaugeMetricFamily
            families[info.name] = kind(info.name, info.description, labels=[*JOB_LABELS, *info.labels])
        for name, labels, value in self._read():
            families[name].add_metric([*self._job, *labels], value)
        return (family for family in families.values() if family.samples)


def registry_of(namespace: str, name: str, read: Callable[[], Iterable[Sample]]) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(_Samples((namespace, name), read))
    return registry
