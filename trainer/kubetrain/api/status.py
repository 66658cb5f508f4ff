"""The status of a TrainingJob. `status.json` in an output has the same shape."""

from dataclasses import dataclass
from enum import Enum

from kubetrain.api.enums import TrainerState
from kubetrain.api.fields import described
from kubetrain.api.heartbeat import Progress


class Phase(str, Enum):
    PENDING = "Pending"
    RUNNING = "Running"
    RESTARTING = "Restarting"
    SUSPENDED = "Suspended"
    SUCCEEDED = "Succeeded"
    FAILED = "Failed"


@dataclass(frozen=True, kw_only=True)
class Condition:
    type: str = described("`Running`, `Suspended`, `Complete` or `Failed`.")
    status: str = described("`True` or `False`.")
    reason: str | None = described("Why, in one word.", None)
    message: str | None = described("Why, in a sentence.", None)
    last_transition_time: str | None = described("When `status` last changed.", None)


@dataclass(frozen=True, kw_only=True)
class Failure:
    reason: str = described("One word for the kind of failure.")
    rank: int | None = described("The first rank to fail.", None)
    pod: str | None = described("Its pod.", None)
    node: str | None = described("Its node.", None)
    exit_code: int | None = described("Its exit code; 128 + N for signal N.", None)
    message: str = described("The cause, and the end of the traceback.", "")


@dataclass(frozen=True, kw_only=True)
class Status:
    state: TrainerState = described("The trainer's state.", TrainerState.INITIALIZING)
    phase: Phase = described("The operator's view of the job.", Phase.PENDING)
    reason: str | None = described("Why the job is in this phase, in one word.", None)
    message: str | None = described("Why, in full.", None)
    warnings: list[str] = described("What does not stop the job, but should be known.", list)
    conditions: list[Condition] = described("For `kubectl wait`.", list)
    progress: Progress | None = described("How far the run is.", None)
    metrics: dict[str, str] = described("The latest reported values, as text.", dict)
    checkpoint: str | None = described("The last good checkpoint.", None)
    restarts: int = described("How often the job has restarted.", 0)
    failures: list[Failure] = described("The last ten failures, oldest first.", list)


def conditions_for(
    phase: Phase, reason: str | None, message: str | None, before: list[Condition], now: str
) -> list[Condition]:
    """All four conditions. The one that holds carries the reason, and each keeps its time until it flips."""
    phases = {
        "Running": Phase.RUNNING,
        "Suspended": Phase.SUSPENDED,
        "Complete": Phase.SUCCEEDED,
        "Failed": Phase.FAILED,
    }
    times = {(condition.type, condition.status): condition.last_transition_time for condition in before}
    return [
        Condition(
            type=name,
            status=str(phase is holds_in),
            reason=(reason if phase is holds_in else None) or phase.value,
            message=message.partition("\n")[0] if message and phase is holds_in else None,
            last_transition_time=times.get((name, str(phase is holds_in)), now),
        )
        for name, holds_in in phases.items()
    ]
