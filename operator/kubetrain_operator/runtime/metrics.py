"""What the operator exports about jobs. It is read from status at each scrape, so it outlasts a change of leader."""

from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kubetrain.api.enums import DeviceType, TrainerState
from kubetrain.api.goodput import seconds_by_activity
from kubetrain.api.metrics import ITERATIONS, JOB_LABELS, PLANNED, VALUE, MetricInfo
from kubetrain.api.names import SWEEP_LABEL
from kubetrain.api.status import Phase
from kubetrain_operator.model.job import TrainingJob
from kubetrain_operator.model.metrics import AVOIDED, GPUS, INFO, JOB_METRICS, PHASE, RESTARTS, STATE, TIME, TRIAL
from kubetrain_operator.model.reasons import NODE_LOST
from kubetrain_operator.plan.blame import RESTART_REASONS

_FAMILIES: dict[str, type[CounterMetricFamily | GaugeMetricFamily]] = {
    "counter": CounterMetricFamily,
    "gauge": GaugeMetricFamily,
}


@dataclass(frozen=True)
class JobMetrics(Collector):
    jobs: list[TrainingJob]
    now: float

    def collect(self) -> Iterator[Metric]:
        families = {
            info: _FAMILIES[info.kind](info.name, info.description, labels=(*JOB_LABELS, *info.labels))
            for info in (*JOB_METRICS, VALUE, ITERATIONS, PLANNED)
        }
        # For a moment after a job is deleted and applied again, the cache can hold both.
        newest = {(job.namespace, job.name): job for job in sorted(self.jobs, key=lambda job: job.version)}
        for key, job in newest.items():
            for info, value, labels in _samples(job, self.now):
                families[info].add_metric((*key, *labels), value)
        yield from families.values()


def _samples(job: TrainingJob, now: float) -> Iterator[tuple[MetricInfo, float, tuple[str, ...]]]:
    spec, status = job.spec, job.status
    at_rest = job.ended or status.phase is Phase.SUSPENDED
    yield from ((STATE, status.state == state, (state.value,)) for state in TrainerState)
    yield from ((PHASE, status.phase is phase, (phase.value,)) for phase in Phase)
    yield INFO, 1, (status.phase.value, status.reason or "")
    if sweep := job.labels.get(SWEEP_LABEL):
        yield TRIAL, 1, (sweep, job.trial_settings or job.name)
    gpus = spec.pod_count * spec.device_count
    yield GPUS, gpus if spec.device_type == DeviceType.GPU and not at_rest else 0, ()
    yield from ((AVOIDED, 1, (each.name, each.reason)) for each in status.avoided_nodes if each.reason != NODE_LOST)
    yield from ((RESTARTS, status.restarts_by_reason.get(reason, 0), (reason,)) for reason in RESTART_REASONS)
    yield from (
        (TIME, seconds, (activity,)) for activity, seconds in seconds_by_activity(job.spec, job.status, now).items()
    )
    if status.state != TrainerState.RUNNING:  # While it trains, its agent exports these.
        yield from ((VALUE, float(value), (name,)) for name, value in status.metrics.items())
        if status.progress:
            yield ITERATIONS, status.progress.iteration, ()
        if status.progress and status.progress.iterations:
            yield PLANNED, status.progress.iterations, ()
