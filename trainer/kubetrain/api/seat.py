"""What a launcher needs to start workers, be it the agent, `kubetrain run` or `fit()`."""

import math
import os
import socket
import sys
from pathlib import Path
from typing import NamedTuple

ON_LOOPBACK = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo0" if sys.platform == "darwin" else "lo")


class Seat(NamedTuple):
    """One worker's place among all."""

    replica: int
    replicas: int
    local_rank: int
    local_size: int
    store_host: str
    store_port: int

    @property
    def rank(self) -> int:
        return self.replica * self.local_size + self.local_rank

    def variables(self) -> dict[str, str]:
        """As torchrun sets them."""
        return {
            "RANK": str(self.rank),
            "WORLD_SIZE": str(self.replicas * self.local_size),
            "LOCAL_RANK": str(self.local_rank),
            "LOCAL_WORLD_SIZE": str(self.local_size),
            "GROUP_RANK": str(self.replica),
            "MASTER_ADDR": self.store_host,
            "MASTER_PORT": str(self.store_port),
            "TORCHELASTIC_USE_AGENT_STORE": "True",  # So that rank 0 joins the store like any other.
            "TORCHELASTIC_RESTART_COUNT": "0",
        }


def listen(host: str, port: int = 0) -> socket.socket:
    """A listening socket. 0.0.0.0 also takes IPv6 where the machine has it, as a pod may have no other address."""
    if host == "0.0.0.0" and socket.has_dualstack_ipv6():
        return socket.create_server(("::", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=4096)
    return socket.create_server((host, port), backlog=4096)


def usable_cpus(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The machine's CPUs, or the container's limit if that is less."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = map(int, " ".join((cgroup / file).read_text() for file in files).split())
        except (OSError, ValueError):
            continue
        if quota > 0:
            return max(min(cpus, math.floor(quota / period)), 1)
    return cpus
