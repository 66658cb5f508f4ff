"""What agents say to each other. Each reports to replica 0, which answers all with one order."""

from dataclasses import dataclass, field
from enum import Enum

from kubetrain.api.heartbeat import Fault, Ledger


class Standing(str, Enum):
    BUSY = "busy"
    """Its workers run, or it could not start any yet."""
    READY = "ready"
    FINISHED = "finished"


@dataclass(frozen=True, kw_only=True)
class Stall:
    """None of a pod's workers has made progress for too long."""

    fault: Fault
    is_waiting: bool
    """Whether all of them wait for other ranks, so that the cause is most likely elsewhere."""


@dataclass(frozen=True, kw_only=True)
class Report:
    standing: Standing
    round: int = 0
    """The latest that this agent has heard of. All below is about that round."""
    generation: int = 0
    """The one that the round belonged to."""
    fault: Fault | None = None
    stall: Stall | None = None
    lost_touch: bool = False
    looks: list[tuple[int, int]] = field(default_factory=list)
    """`Pulse.looks` of each worker."""
    ledger: Ledger | None = None
    """Only between rounds."""


class Action(str, Enum):
    WORK = "work"
    BREAK = "break"
    """End the round, if it still runs, and wait."""
    FINISH = "finish"
    GIVE_UP = "give up"


@dataclass(frozen=True, kw_only=True)
class Order:
    action: Action = Action.BREAK
    round: int = 0
    store_port: int = 0
    ledger: Ledger = field(default_factory=Ledger)
    cause: Fault | None = None
    replica: int = 0
    """Where the cause is."""
