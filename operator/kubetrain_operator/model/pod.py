"""A pod, reduced to what the planner asks about it."""

import re
from dataclasses import dataclass
from typing import Any

from kubetrain.api.heartbeat import Heartbeat
from kubetrain.api.names import GROUP, KIND, MEMBERSHIP_ANNOTATION, RUNTIME_CONTAINER, TRAINER_CONTAINER
from kubetrain.api.times import parse_time
from kubetrain_operator.model.text import clip

REMINDER_ANNOTATION = f"{GROUP}/reminder"
AVOIDS_ANNOTATION = f"{GROUP}/avoids"
KUEUE_FINALIZER = "kueue.x-k8s.io/managed"
_MAX_MESSAGE = 1500
_SETTING_UP = ("ContainerCreating", "PodInitializing")


@dataclass(frozen=True)
class Why:
    """What a part of Kubernetes says: one word, and a sentence."""

    reason: str
    message: str = ""

    @staticmethod
    def parse(source: dict[str, Any], fallback: str = "Unknown") -> "Why":
        return Why(clip(source.get("reason") or fallback, 64), clip(source.get("message") or "", _MAX_MESSAGE))


@dataclass(frozen=True, kw_only=True)
class Exit:
    """How a container ended."""

    container: str
    code: int
    why: Why  # The message is the termination message, or the end of the log, unless it was a heartbeat.
    time: float
    last_word: Heartbeat | None = None

    @property
    def could_not_start(self) -> bool:
        return self.why.reason in ("StartError", "ContainerCannotRun")

    @property
    def vanished(self) -> bool:
        """The kubelet found the container gone, and made up this exit."""
        return self.why.reason == "ContainerStatusUnknown"


@dataclass(frozen=True, kw_only=True)
class Pod:
    namespace: str
    name: str
    uid: str
    version: int
    owner: str | None  # The UID of its TrainingJob.
    membership: str | None = None
    reminder: str | None = None
    ip: str | None = None
    node: str | None = None
    placed_at: float | None = None
    avoids: frozenset[str] = frozenset()  # The nodes that it was made to keep off.
    gates: tuple[str, ...] = ()
    waiting: Why | None = None  # The scheduler's words, or the kubelet's.
    started: bool = False  # The trainer container runs, or has run.
    busy: bool = False  # One of its containers, not counting init containers, has yet to end.
    image_id: str | None = None
    runtime_image_id: str | None = None
    commit: str | None = None  # What it has checked out.
    exit: Exit | None = None  # The trainer container's.
    init_exit: Exit | None = None  # That of an init container that failed.
    disruption: Why | None = None  # Why Kubernetes or Kueue is taking the pod away.
    finalizers: tuple[str, ...] = ()
    in_kueue: bool = False
    group_stopped: bool = False  # Kueue takes all pods of the group away together.
    node_silent: bool = False
    halting: bool = False  # Told to stop its containers, but to stay.
    terminal: bool = False  # All containers have ended, so it holds nothing.
    delete_requested_at: float | None = None
    delete_by: float | None = None
    gone: bool = False  # No longer in the API server. This is how it was last seen.

    @property
    def running(self) -> bool:
        return self.started and not (self.exit or self.terminal or self.gone)

    @property
    def being_set_up(self) -> bool:
        """The kubelet is at work on it. If that goes badly, only its events say so."""
        return self.live and not self.started and self.waiting is not None and self.waiting.reason in _SETTING_UP

    @property
    def deactivated(self) -> bool:
        """Kueue has stopped its Workload, and will not queue it again. The reason goes on with the cause, if any."""
        return self.disruption is not None and self.disruption.reason.startswith("WorkloadEvictedDueToDeactivated")

    @property
    def live(self) -> bool:
        """It may hold a node's resources, now or later."""
        return not (self.terminal or self.gone or (self.delete_by and not self.node))

    @staticmethod
    def parse(body: dict[str, Any]) -> "Pod":
        metadata, spec, status = body["metadata"], body["spec"], body.get("status", {})
        owners = (o["uid"] for o in metadata.get("ownerReferences", ()) if o.get("controller") and o["kind"] == KIND)
        conditions = {condition["type"]: condition for condition in status.get("conditions", ())}
        inits, containers = status.get("initContainerStatuses", []), status.get("containerStatuses", [])
        trainer: dict[str, Any] = next((c for c in containers if c["name"] == TRAINER_CONTAINER), {})
        runtime: dict[str, Any] = next((c for c in inits if c["name"] == RUNTIME_CONTAINER), {})
        sidecars = {c["name"] for c in spec.get("initContainers", ()) if c.get("restartPolicy") == "Always"}
        init_exits = (_exit(container) for container in inits if container["name"] not in sidecars)
        trainer_exit = _exit(trainer)
        placed = conditions.get("PodScheduled", {}).get("lastTransitionTime") or metadata["creationTimestamp"]
        delete_by = parse_time(metadata["deletionTimestamp"]) if "deletionTimestamp" in metadata else None
        return Pod(
            namespace=metadata["namespace"],
            name=metadata["name"],
            uid=metadata["uid"],
            version=int(metadata["resourceVersion"]),
            owner=next(owners, None),
            membership=metadata.get("annotations", {}).get(MEMBERSHIP_ANNOTATION),
            reminder=metadata.get("annotations", {}).get(REMINDER_ANNOTATION),
            ip=status.get("podIP"),
            node=spec.get("nodeName"),
            placed_at=parse_time(placed) if spec.get("nodeName") else None,
            avoids=frozenset(metadata.get("annotations", {}).get(AVOIDS_ANNOTATION, "").split()),
            gates=tuple(gate["name"] for gate in spec.get("schedulingGates", ())),
            waiting=_waiting(conditions, inits + containers),
            started="running" in trainer.get("state", {}) or _ran(trainer_exit),
            busy=any("terminated" not in container.get("state", {}) for container in containers),
            image_id=trainer.get("imageID"),
            runtime_image_id=runtime.get("imageID"),
            commit=_commit(runtime.get("state", {}).get("terminated", {})),
            exit=trainer_exit,
            init_exit=next((ended for ended in init_exits if ended and ended.code), None),
            disruption=_disruption(conditions, status),
            finalizers=tuple(metadata.get("finalizers", ())),
            in_kueue=metadata.get("labels", {}).get("kueue.x-k8s.io/managed") == "true",
            group_stopped=conditions.get("TerminationTarget", {}).get("status") == "True",
            node_silent=_node_silent(conditions),
            halting=spec.get("activeDeadlineSeconds") == 1,
            terminal=status.get("phase") in ("Succeeded", "Failed"),
            delete_requested_at=delete_by and delete_by - metadata.get("deletionGracePeriodSeconds", 0),
            delete_by=delete_by,
        )


def _exit(container: dict[str, Any]) -> Exit | None:
    ended = container.get("state", {}).get("terminated")
    if not ended:
        return None
    last_word = Heartbeat.parse(ended.get("message", ""))
    last_word = last_word if last_word and last_word.job else None  # Any JSON object parses, and a log may end in one.
    return Exit(
        container=container["name"],
        code=ended["exitCode"],
        why=Why.parse({**ended, "message": ""} if last_word else ended, "Error"),
        time=parse_time(ended["finishedAt"]) if ended.get("finishedAt") else 0.0,
        last_word=last_word,
    )


def _commit(ended: dict[str, Any]) -> str | None:
    found = re.fullmatch(r"[0-9a-f]{40}([0-9a-f]{24})?", ended.get("message", "").strip())
    return found[0] if found and ended.get("exitCode") == 0 else None


def _ran(ended: Exit | None) -> bool:
    return ended is not None and not (ended.could_not_start or ended.vanished)


def _waiting(conditions: dict[str, Any], containers: list[dict[str, Any]]) -> Why | None:
    if conditions.get("PodScheduled", {}).get("status") == "False":
        return Why.parse(conditions["PodScheduled"])
    waits = [Why.parse(c["state"]["waiting"]) for c in containers if "waiting" in c.get("state", {})]
    return min(waits, key=lambda why: why.reason in _SETTING_UP, default=None)


def _disruption(conditions: dict[str, Any], status: dict[str, Any]) -> Why | None:
    if status.get("phase") == "Failed" and status.get("reason"):  # The kubelet evicted the pod, or did not admit it.
        return Why.parse(status)
    for kind in ("TerminationTarget", "DisruptionTarget"):  # Kueue's, and Kubernetes' own.
        if conditions.get(kind, {}).get("status") == "True":
            return Why.parse(conditions[kind])
    return None


def _node_silent(conditions: dict[str, Any]) -> bool:
    """When a node stops reporting, its pods are marked not ready, and what the kubelet last said is left as it was."""
    ready, containers = conditions.get("Ready", {}), conditions.get("ContainersReady", {})
    return bool(
        ready.get("status") == "False"
        and containers.get("status") == "True"
        and ready.get("reason") != "ReadinessGatesNotReady"
    )
