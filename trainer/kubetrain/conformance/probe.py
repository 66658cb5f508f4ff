"""The task of `kubetrain doctor --run`. It trains for a moment, and reports what its pods can tell of the cluster."""

import contextlib
import functools
import http.client
import time

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import kubetrain as kt
from kubetrain.api.assignment import AGENT_PORT
from kubetrain.api.heartbeat import Heartbeat

_REPEATS = 5
_SCRAPE_SECONDS = 45  # Prometheus has to find the pod, and then scrapes every 15 s.


class Probe(kt.Task):
    def __init__(self) -> None:
        super().__init__()
        self.line = nn.Linear(1, 1)

    def train_data(self) -> TensorDataset:
        return TensorDataset(torch.linspace(-1, 1, 4096)[:, None])

    def compute_loss(self, batch: list[Tensor]) -> Tensor:
        (x,) = batch
        kt.report(bus_bandwidth=_bus_bandwidth(x.device), scraped=float(_is_scraped()))
        return nn.functional.mse_loss(self.line(x), 2 * x)

    def make_optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.1)


@functools.cache
def _bus_bandwidth(device: torch.device) -> float:
    """In GB/s, as NCCL's own tests define it, so that it compares with a link's speed at any number of ranks."""
    data, ranks, times = torch.zeros(2**22 if device.type == "cpu" else 2**27, device=device), dist.get_world_size(), []
    for _ in range(_REPEATS + 1):
        began = time.perf_counter()
        dist.all_reduce(data)
        data[0].item()  # It waits for the device.
        times.append(time.perf_counter() - began)
    median = sorted(times[1:])[_REPEATS // 2]
    return data.nbytes * 2 * (ranks - 1) / ranks / median / 1e9


@functools.cache
def _is_scraped() -> bool:
    deadline = time.monotonic() + _SCRAPE_SECONDS
    while time.monotonic() < deadline:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", AGENT_PORT, timeout=10)) as agent:
            agent.request("GET", "/heartbeat")
            if (beat := Heartbeat.parse(agent.getresponse().read())) and beat.scraped:
                return True
        time.sleep(1)
    return False
