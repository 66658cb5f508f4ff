"""A worker's line to its agent."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Outlet:
    job: str
    name: str
    namespace: str
    generation: int
    send_heartbeat: Callable[[bytes], None]
    send_metrics: Callable[[bytes], None]


current: Outlet | None = None
"""Set in a worker that an agent started."""
