"""Posts an Event for each transition and each new warning.

They wait in their own line, and are dropped sooner than hold up a job.
"""

import asyncio
import contextlib
import logging
import time

from kubetrain.api.names import API_VERSION, KIND
from kubetrain.api.status import Phase, Status
from kubetrain.api.times import format_time
from kubetrain_operator.model import reasons
from kubetrain_operator.model.job import TrainingJob
from kubetrain_operator.model.text import clip
from kubetrain_operator.plan.outcomes import story_of
from kubetrain_operator.runtime.client import ApiClient, ApiError, Body, path_of

log = logging.getLogger(__name__)
_ORDINARY = (None, reasons.STARTING, reasons.QUEUED, reasons.RESIZING, reasons.SUSPENDING)
_WARNED = "Warned"
_SENTENCES = {Phase.RUNNING: "all pods are running", Phase.SUCCEEDED: "every replica has finished"}


class Events:
    def __init__(self, client: ApiClient) -> None:
        self._client = client
        self._line: asyncio.Queue[Body] = asyncio.Queue(maxsize=4096)

    def post_changes(self, job: TrainingJob, after: Status) -> None:
        before = job.status
        known = {(failure.time, failure.pod, failure.in_place) for failure in before.failures}
        new = [failure for failure in after.failures if (failure.time, failure.pod, failure.in_place) not in known]
        # A restart in place is often over before it is heard of, and then shows in no phase.
        unseen = [failure for failure in new if failure.in_place and story_of(failure) != after.message]
        for failure in unseen:
            self._post(job, after.phase, failure.reason, story_of(failure), "Warning")
        for warning in (warning for warning in after.warnings if warning not in before.warnings):
            self._post(job, after.phase, _WARNED, warning, "Warning")
        if (before.phase, before.reason) != (after.phase, after.reason) or len(new) > len(unseen):
            reason, kind = after.reason or after.phase.value, "Normal" if after.reason in _ORDINARY else "Warning"
            self._post(job, after.phase, reason, after.message or _SENTENCES.get(after.phase, reason), kind)

    def _post(self, job: TrainingJob, phase: Phase, reason: str, message: str, kind: str) -> None:
        message = clip(message, 1000)
        log.info("%s/%s: %s, %s: %r", job.namespace, job.name, phase.value, reason, message[:200])
        about = {"apiVersion": API_VERSION, "kind": KIND, "namespace": job.namespace, "name": job.name, "uid": job.uid}
        now = format_time(time.time(), "seconds")
        event = {
            "metadata": {"name": f"{job.name}.{time.time_ns():x}", "namespace": job.namespace},
            "involvedObject": about,
            "type": kind,
            "reason": reason,
            "message": message,
            "source": {"component": "kubetrain"},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        with contextlib.suppress(asyncio.QueueFull):
            self._line.put_nowait(event)

    async def run(self) -> None:
        while True:
            event = await self._line.get()
            try:
                await self._client.request("POST", path_of("Event", event["metadata"]["namespace"]), event)
            except ApiError as error:
                log.info("dropped an event: %s", error)
