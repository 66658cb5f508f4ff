"""Builds jobs and pods as the API server would hold them, and moves pods on as a scheduler and a kubelet would."""

import json
from dataclasses import replace
from typing import Any

from kubetrain.api.codec import encode
from kubetrain.api.heartbeat import Heartbeat
from kubetrain.api.times import format_time
from kubetrain_operator.builders.names import pod_names
from kubetrain_operator.model.job import TrainingJob
from kubetrain_operator.model.pod import Pod
from kubetrain_operator.model.settings import OperatorSettings
from kubetrain_operator.plan.actions import (
    Announce,
    Create,
    Delete,
    DeleteJob,
    DeletePodGroup,
    Halt,
    RemoveFinalizer,
    Restore,
    SuspendJob,
)
from kubetrain_operator.plan.defaults import reads_claims
from kubetrain_operator.plan.planner import plan
from kubetrain_operator.plan.scene import Refusal, Scene

Body = dict[str, Any]
START = 1_800_000_000.0
UID = "job-uid"
SETTINGS = OperatorSettings(namespace="kubetrain-system", trainer_image="example.com/trainer:1")
TASK = {"task": "a:B", "epochs": 1, "replicas": 2, "output": "pvc://runs/x"}
COMMAND = {"command": ["train"], "replicas": 2}


def job_body(spec: Body, **metadata: object) -> Body:
    defaults = {"name": "job", "namespace": "default", "uid": UID, "resourceVersion": "1", "generation": 1}
    return {"metadata": {**defaults, **metadata}, "spec": spec}


def admit(pod: Body, now: float) -> Body:
    pod = json.loads(json.dumps(pod))
    pod["metadata"].update(uid=f"uid-{pod['metadata']['name']}", resourceVersion="1", creationTimestamp=_stamp(now))
    return {**pod, "status": {"phase": "Pending", "conditions": []}}


def _stamp(now: float) -> str:
    return format_time(now, "seconds")


def set_condition(pod: Body, kind: str, status: bool, **more: str) -> None:
    others = [condition for condition in pod["status"]["conditions"] if condition["type"] != kind]
    pod["status"]["conditions"] = [*others, {"type": kind, "status": str(status), **more}]


def _set_state(pod: Body, **state: Body) -> None:
    pod["status"]["containerStatuses"] = [{"name": "trainer", "state": state}]


def place(pod: Body, now: float, waiting: str = "ContainerCreating") -> None:
    pod["spec"].update(nodeName="node", schedulingGates=[])
    set_condition(pod, "PodScheduled", True, lastTransitionTime=_stamp(now))
    _set_state(pod, waiting={"reason": waiting, "message": "the kubelet's words"})


def run(pod: Body, now: float) -> None:
    place(pod, now)
    _set_state(pod, running={})
    generation, replica = pod["metadata"]["name"].split("-")[-2:]
    pod["status"].update(phase="Running", podIP=f"10.0.0.{generation}{replica}")
    set_condition(pod, "ContainersReady", True)


def end(pod: Body, now: float, code: int, message: str = "", reason: str = "Error") -> None:
    _set_state(pod, terminated={"exitCode": code, "reason": reason, "message": message, "finishedAt": _stamp(now)})
    pod["status"]["phase"] = "Failed" if code else "Succeeded"


def membership(pod: Body) -> Body:
    return json.loads(pod["metadata"]["annotations"]["kubetrain.dev/membership"])


def request_deletion(pod: Body, now: float, grace: int = 120) -> None:
    pod["metadata"].update(deletionTimestamp=_stamp(now + grace), deletionGracePeriodSeconds=grace)


class World:
    """One job, with an operator that sees everything at once. Deleted pods stay until `reap`."""

    def __init__(self, spec: Body, settings: OperatorSettings = SETTINGS, claimed=None, **metadata: object) -> None:
        self.body, self.settings, self.now = job_body(dict(spec), **metadata), settings, START
        self.all_pods: dict[str, Body] = {}
        self.heartbeat: Heartbeat | None = None
        self.refusal: Refusal | None = None
        self.frozen: frozenset[str] = frozenset()
        self.unreachable: frozenset[str] = frozenset()
        self.quota, self.claimed = 9999, claimed
        self.created: list[Body] = []
        self.deleted = False
        self.deleted_pod_groups: list[str] = []
        self.step()

    @property
    def pods(self) -> list[Body]:
        """The members that exist, by replica."""
        names = pod_names(TrainingJob.parse(self.body), self.status.gang)
        return [self.all_pods[name] for name in names if name in self.all_pods]

    @property
    def names(self) -> list[str]:
        """GENERATION-REPLICA of every pod."""
        return sorted("-".join(name.split("-")[-2:]) for name in self.all_pods)

    def step(self, seconds: float = 0) -> None:
        """Let time pass, then plan and act until there is nothing more to do."""
        self.now += seconds
        for _ in range(100):
            job, pods = TrainingJob.parse(self.body), [Pod.parse(pod) for pod in self.all_pods.values()]
            scene = Scene(job=job, pods=pods, now=self.now, settings=self.settings, heartbeat=self.heartbeat)
            scene = replace(scene, deleted_pod_group=next(reversed(self.deleted_pod_groups), None))
            scene = replace(scene, claimed=self.claimed if reads_claims(scene) else None)
            decided = plan(replace(scene, refusal=self.refusal, frozen=self.frozen, unreachable=self.unreachable))
            self.status, self.wake_at, self.refusal = decided.status, decided.wake_at, None
            self.body["status"] = encode(decided.status)
            for action in decided.actions:
                self._do(action)
            if self.deleted or (decided.status == job.status and not decided.actions):
                return
        raise AssertionError("the planner never comes to rest")

    def _do(self, action: object) -> None:
        match action:
            case Create(body) if body["kind"] == "Pod" and len(self.all_pods) >= self.quota:
                self.refusal = Refusal("exceeded quota", final=False)
            case Create(body) | Restore(body):
                self.created.append(body)
                if body["kind"] == "Pod":
                    self.all_pods[body["metadata"]["name"]] = admit(body, self.now)
            case Announce(pod, membership, reminder):
                told = {"kubetrain.dev/membership": membership, "kubetrain.dev/reminder": reminder or pod.reminder}
                self.all_pods[pod.name]["metadata"]["annotations"].update(told)
            case Halt(pod):
                self.all_pods[pod.name]["spec"]["activeDeadlineSeconds"] = 1
            case Delete(pod, True) if pod.finalizers:
                request_deletion(self.all_pods[pod.name], pod.delete_requested_at, grace=0)
            case RemoveFinalizer(pod, finalizer):
                self.all_pods[pod.name]["metadata"]["finalizers"].remove(finalizer)
                if pod.finalizers == (finalizer,):
                    del self.all_pods[pod.name]
            case DeletePodGroup(identity):
                self.deleted_pod_groups.append(identity["metadata"]["name"])
            case SuspendJob():
                self.body["spec"]["suspend"] = True
                self.body["metadata"]["generation"] += 1
            case Delete(pod, force) if force or pod.terminal or not pod.node:
                del self.all_pods[pod.name]
            case Delete(pod):
                request_deletion(self.all_pods[pod.name], self.now)
            case DeleteJob():
                self.deleted = True

    def wake(self) -> float:
        """Sleep as long as the plan asks, and say how long that was."""
        slept = self.wake_at - self.now
        self.step(slept)
        return slept

    def start(self) -> "World":
        for pod in self.pods:
            run(pod, self.now)
        self.step()
        return self

    def reap(self) -> None:
        self.all_pods = {name: pod for name, pod in self.all_pods.items() if "deletionTimestamp" not in pod["metadata"]}
        self.step()

    def edit(self, **spec: object) -> None:
        self.body["spec"].update(spec)
        self.body["metadata"]["generation"] += 1
        self.step()

    def beat(self, **fields: Any) -> Heartbeat:
        return Heartbeat(**{"job": UID, "generation": self.status.gang.generation, **fields})

    def exit(self, replica: int, code: int, *, reason: str = "Error", log: str = "", **last_word: Any) -> None:
        message = self.beat(**last_word).to_bytes().decode() if last_word else log
        end(self.pods[replica], self.now, code, message, reason)
