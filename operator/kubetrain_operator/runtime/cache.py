"""The operator's picture of the cluster. It learns from watches, lists and its own writes, in any order."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from kubetrain.api.errors import FieldError
from kubetrain.api.heartbeat import Heartbeat
from kubetrain.api.names import KIND
from kubetrain.api.status import GangState
from kubetrain_operator.model.job import TrainingJob
from kubetrain_operator.model.pod import Pod, Why
from kubetrain_operator.runtime.client import Body

log = logging.getLogger(__name__)
_REMEMBER_SECONDS = 300  # What was deleted, so that late news cannot bring it back.


class Cache:
    """An object only ever moves to a higher resourceVersion. `changed` gets the UID of each job that is affected."""

    def __init__(self, changed: Callable[[str], None]) -> None:
        self.changed = changed
        self.jobs: dict[str, TrainingJob] = {}
        self.heartbeats: dict[str, Heartbeat] = {}
        self.unreachable: dict[str, frozenset[str]] = {}  # By the job's UID: those of its pods on a dead node.
        self.complaints: dict[str, Why] = {}  # By pod UID.
        self.accounted_for: dict[str, int] = {}  # For each job, a generation of which we know every pod ever made.
        self.lost_services: set[str] = set()  # By the job's UID, as is the next.
        self.deleted_pod_groups: dict[str, str] = {}
        self._pods: dict[str, dict[str, Pod]] = defaultdict(dict)  # By their owner's UID, then their own.
        self._deleted: dict[str, float] = {}
        self.ahead_of_watch: dict[str, float] = {}  # By kind: since when its watch has owed us an event.

    def pods_of(self, job: TrainingJob) -> list[Pod]:
        """With those deleted a short while ago, whose last state may say why. Anyone can name a job as an owner."""
        return [pod for pod in self._pods.get(job.uid, {}).values() if pod.namespace == job.namespace]

    def put(self, kind: str, body: Body, *, watched: bool = False, notify: bool = True) -> None:
        owner = self._put_job(body) if kind == KIND else self._put_pod(body)
        if watched:
            self.ahead_of_watch.pop(kind, None)
        elif owner:
            self.ahead_of_watch.setdefault(kind, time.monotonic())
        if owner and notify:
            self.changed(owner)

    def _put_job(self, body: Body) -> str | None:
        uid, known = body["metadata"]["uid"], self.jobs.get(body["metadata"]["uid"])
        if uid in self._deleted or (known and known.version >= int(body["metadata"]["resourceVersion"])):
            return None
        try:
            self.jobs[uid] = TrainingJob.parse(body, known)
        except FieldError as error:  # Someone has written to its status, or the CRD is not this release's.
            log.error("cannot read the job %s/%s: %s", body["metadata"]["namespace"], body["metadata"]["name"], error)
            return None
        return self.jobs[uid].uid

    def _put_pod(self, body: Body) -> str | None:
        pod = Pod.parse(body)
        if pod.owner is None or pod.uid in self._deleted:
            return None
        known = self._pods[pod.owner].get(pod.uid)
        if known and known.version >= pod.version:
            return None
        self._pods[pod.owner][pod.uid] = pod
        return pod.owner

    def remove(self, kind: str, body: Body) -> None:
        self.put(kind, body, watched=True)
        if kind == KIND:
            self.forget_job(body["metadata"]["uid"])
        else:
            self.forget_pod(Pod.parse(body))

    def forget_job(self, uid: str) -> None:
        self._deleted[uid] = time.monotonic()
        self.jobs.pop(uid, None)
        self.heartbeats.pop(uid, None)
        self.unreachable.pop(uid, None)
        self.accounted_for.pop(uid, None)
        self.deleted_pod_groups.pop(uid, None)
        self.lost_services.discard(uid)
        self.changed(uid)

    def lose_service(self, uid: str) -> None:
        if (job := self.jobs.get(uid)) and job.status.gang and job.status.gang.state is not GangState.CLOSED:
            self.lost_services.add(uid)
            self.changed(uid)

    def forget_pod(self, pod: Pod) -> None:
        self._deleted[pod.uid] = time.monotonic()
        if pod.owner and (known := self._pods.get(pod.owner, {}).get(pod.uid)):
            self._pods[pod.owner][pod.uid] = replace(known, gone=True)
            self.changed(pod.owner)

    def keep_only(self, kind: str, namespace: str | None, uids: set[str], version: int) -> None:
        """Forget what a list at `version` should have held and did not."""
        pods = (pod for pods in self._pods.values() for pod in pods.values() if not pod.gone)
        known: list[TrainingJob | Pod] = [*self.jobs.values()] if kind == KIND else [*pods]
        for item in known:
            if namespace in (None, item.namespace) and item.version <= version and item.uid not in uids:
                if isinstance(item, TrainingJob):
                    self.forget_job(item.uid)
                else:
                    self.forget_pod(item)

    def prune(self) -> None:
        old = time.monotonic() - _REMEMBER_SECONDS
        self._deleted = {uid: when for uid, when in self._deleted.items() if when > old}
        for owner, pods in list(self._pods.items()):
            self._pods[owner] = {uid: pod for uid, pod in pods.items() if not pod.gone or uid in self._deleted}
            if not self._pods[owner]:
                del self._pods[owner]
