"""What a plan can ask for. Each action is safe to repeat."""

from dataclasses import dataclass
from typing import Any

from kubetrain_operator.model.pod import Pod


@dataclass(frozen=True)
class Create:
    body: dict[str, Any]


@dataclass(frozen=True)
class Restore:
    """Make anew what someone may have deleted. The job goes on even if that is refused.

    A full quota refuses an object that exists, too.
    """

    body: dict[str, Any]


@dataclass(frozen=True)
class Announce:
    """Tell a pod who is in the job."""

    pod: Pod
    membership: str
    reminder: str | None = None  # Any new value makes the kubelet look at the pod again.


@dataclass(frozen=True)
class Halt:
    """Stop a pod's containers, and keep the pod for its logs."""

    pod: Pod


@dataclass(frozen=True)
class Delete:
    pod: Pod
    force: bool = False  # Do not wait for its node to confirm.


@dataclass(frozen=True)
class RemoveFinalizer:
    pod: Pod
    finalizer: str


@dataclass(frozen=True)
class DeletePodGroup:
    identity: dict[str, Any]


@dataclass(frozen=True)
class SuspendJob:
    pass


@dataclass(frozen=True)
class DeleteJob:
    pass


Action = Create | Restore | Announce | Halt | Delete | RemoveFinalizer | DeletePodGroup | SuspendJob | DeleteJob
