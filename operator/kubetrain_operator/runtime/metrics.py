"""What the operator exports about jobs. It is read from the store at each scrape, so a deleted job leaves nothing."""

from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kubetrain.api.enums import TrainerState
from kubetrain_operator.model.job import Job

_LABELS = ("namespace", "trainingjob")


@dataclass(frozen=True)
class JobMetrics(Collector):
    jobs: list[Job]

    def collect(self) -> Iterator[Metric]:
        states = GaugeMetricFamily("kubetrain_job_state", "1 for the job's state, else 0.", labels=(*_LABELS, "state"))
        values = GaugeMetricFamily(
            "kubetrain_metric", "The latest value that the job reported.", labels=(*_LABELS, "name")
        )
        # For a moment after a job is deleted and applied again, the store can hold both.
        newest = {(job.namespace, job.name): job for job in sorted(self.jobs, key=lambda job: job.version)}
        for key, job in newest.items():
            for state in TrainerState:
                states.add_metric((*key, state.value), job.status.state == state)
            if job.ended:  # Until then its agent exports them. Finished pods are not scraped.
                for name, value in job.status.metrics.items():
                    values.add_metric((*key, name), float(value))
        yield states
        yield values
