"""When a job runs, restarts and is removed. These fields can change at any time."""

import functools
import re
from dataclasses import dataclass

from kubetrain.api.fields import MAX_INT32, Pattern, described

DURATION = Pattern(r"([1-9][0-9]{0,5}[hms]){1,3}", 'write whole numbers with units, such as "90s", "15m" or "1h30m"')


@functools.lru_cache(maxsize=16)  # An agent asks in each of its turns.
def seconds_in(duration: str) -> int:
    units = {"h": 3600, "m": 60, "s": 1}
    return sum(int(count) * units[unit] for count, unit in re.findall(r"([0-9]+)([hms])", duration))


@dataclass(frozen=True, kw_only=True)
class FailurePolicy:
    max_restarts: int = described(
        "Restarts after a failure of the program. Evictions, preemptions and lost pods do not count.",
        3,
        minimum=0,
        maximum=MAX_INT32,
    )
    startup_timeout: str = described(
        "How long pods that have their nodes may take to start, and how long the others wait for a lost pod's "
        "replacement. Also the bound on one step that may be slow: setting up, compiling, a batch of an evaluation, "
        "or a save.",
        "15m",
        max_length=24,
        pattern=DURATION,
    )
    scheduling_timeout: str | None = described(
        "How long some pods may hold their nodes while the others have none. Then all are released, to try again. "
        "Default: no limit under Kueue or a gang scheduler, else `3m`, or `startupTimeout` if that is less.",
        None,
        max_length=24,
        pattern=DURATION,
    )
    stall_timeout: str = described(
        "No progress for this long is a failure, with the reason `Stalled`.", "10m", max_length=24, pattern=DURATION
    )
    rescue: bool = described(
        "After a fault, go on from a survivor's state or from snapshots in the pods' memory, not from the checkpoint.",
        True,
    )


@dataclass(frozen=True, kw_only=True)
class LifecycleFields:
    suspend: bool = described("Stop the pods, and start no new ones until this is false again.", False)
    failure_policy: FailurePolicy = described("How to recover, and when to give up.", FailurePolicy)
    active_deadline_seconds: int | None = described(
        "Fail the job after this long. Time spent suspended or in a queue does not count.",
        None,
        minimum=1,
        maximum=MAX_INT32,
    )
    ttl_seconds_after_finished: int | None = described(
        "Delete the job this long after it has ended. Its output stays.", None, minimum=0, maximum=MAX_INT32
    )
