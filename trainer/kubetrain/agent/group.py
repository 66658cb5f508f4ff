"""What an agent needs of whatever it runs: a launcher, which starts a group of workers for each round."""

import socket
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kubetrain.agent.rounds import Regrouping, Stall
from kubetrain.api.assignment import Assignment, Membership
from kubetrain.api.heartbeat import Fault, Heartbeat, Ledger
from kubetrain.api.metrics import Sample
from kubetrain.api.rendezvous import RankInfo, RoundPlan
from kubetrain.api.spec.lifecycle import FailurePolicy

RESCUE_FOLDER, COPIES_FOLDER = "rescue", "copies"
"""In `Round.folder`."""


@dataclass(frozen=True)
class Round:
    assignment: Assignment
    membership: Membership
    ledger: Ledger
    ranks: list[RankInfo]
    """Those of this pod, one for each device, as the round's plan assigns them."""
    folder: Path
    """The agent's own, for its whole life."""
    checkpoint: str | None = None
    """The last that the job is known to have saved."""
    number: int = 0
    plan: RoundPlan | None = None


class WorkerGroup(ABC):
    """The workers of one pod in one round. No method may wait for long."""

    def __init__(self) -> None:
        self.faults: list[Fault] = []
        """The first breaks off the round in all pods."""
        self.was_signalled = False
        """Whether SIGTERM reached a worker, which the agent then takes as meant for the pod."""

    @abstractmethod
    def waitables(self) -> list[Any]:
        """What becomes readable when `poll` has something to do. It is called 20 times a second in any case."""

    @abstractmethod
    def poll(self, policy: FailurePolicy) -> Stall | None:
        """Take in what the workers have said and done. Returns their stall, for as long as it lasts."""

    @property
    @abstractmethod
    def is_running(self) -> bool: ...

    @property
    @abstractmethod
    def has_finished(self) -> bool:
        """Whether all have done their work, with no fault. They may not have exited yet."""

    @abstractmethod
    def stop(self) -> None:
        """Pass on SIGTERM. The bound on that is the pod's grace period."""

    @abstractmethod
    def break_off(self, cause: Fault | None) -> None:
        """The round is over. From now on `poll` sees to it that `is_running` turns false within a bound."""

    def regroup(self, how: Regrouping) -> None:
        """End the round at the next moment that loses nothing, if the workers know of such."""
        self.break_off(None)

    @abstractmethod
    def kill(self) -> None:
        """Leave no process behind."""

    @abstractmethod
    def heartbeat(self) -> Heartbeat:
        """RUNNING once they train, with rank 0's progress. The agent fills in the rest."""

    @abstractmethod
    def samples(self) -> list[Sample]: ...

    def stack_samples(self) -> list[tuple[int, int]]:
        """`Pulse.stack_samples` of each worker, if they keep that."""
        return []


class Launcher(ABC):
    """Starts each round's workers."""

    is_ready = True

    @abstractmethod
    def start(self, round: Round, store: socket.socket | None) -> WorkerGroup:
        """On the leader, `store` listens on the ranks' `store_port`. The agent closes it afterwards."""

    def forget(self) -> None:  # noqa: B027
        """Other pods train on, so what the workers have left behind is out of date."""

    def save(self, membership: Membership) -> None:  # noqa: B027
        """The pod is about to end: put into the output whatever the workers have left behind."""
