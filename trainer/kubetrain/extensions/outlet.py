"""A worker's line to its agent."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from kubetrain.api.heartbeat import Ledger


@dataclass(frozen=True, kw_only=True)
class Outlet:
    job: str
    name: str
    namespace: str
    generation: int
    send_heartbeat: Callable[[bytes], None]
    send_metrics: Callable[[bytes], None]
    on_meeting: Callable[[], None]
    """Call this when the ranks have made their connections."""
    on_error: Callable[[BaseException], object]
    """Call this before any tidying up, so that the other ranks need not wait for that."""
    is_broken_off: Callable[[], bool]
    """Whether the agent has ended the round, after which no collective can succeed."""
    ledger: Ledger
    may_restart: bool
    rescue_folder: Path | None
    """Where a state can be left for the next round. None if rescue is off."""


current: Outlet | None = None
"""Set in a worker that an agent started."""
