"""What the operator measures about itself."""

import mmap
from pathlib import Path

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, disable_created_metrics

from kubetrain_operator.model.metrics import API_REQUESTS, LEADER, MEMORY, QUEUE_DEPTH, RECONCILE_TIME

disable_created_metrics()
REGISTRY = CollectorRegistry()

leader = Gauge(LEADER.name, LEADER.description, registry=REGISTRY)
queue_depth = Gauge(QUEUE_DEPTH.name, QUEUE_DEPTH.description, QUEUE_DEPTH.labels, registry=REGISTRY)
reconcile_time = Histogram(RECONCILE_TIME.name, RECONCILE_TIME.description, registry=REGISTRY)

_memory = Gauge(MEMORY.name, MEMORY.description, registry=REGISTRY)
_memory.set_function(lambda: int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE)

_requests = Counter(API_REQUESTS.name, API_REQUESTS.description, API_REQUESTS.labels, registry=REGISTRY)
_by_result = {result: _requests.labels(result) for result in ("ok", "stale", "refused", "error")}  # All start at 0.


def count_request(code: int) -> None:
    if code in (404, 409):
        _by_result["stale"].inc()
    elif 400 <= code < 500 and code != 429:
        _by_result["refused"].inc()
    else:
        _by_result["ok" if 200 <= code < 300 else "error"].inc()
