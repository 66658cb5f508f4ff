"""Posts an Event for each transition. They wait in their own line, and are dropped sooner than hold up a job."""

import asyncio
import contextlib
import logging
import time

from kubetrain.api.names import API_VERSION, KIND
from kubetrain.api.status import Phase, Status
from kubetrain_operator.model.job import Job
from kubetrain_operator.model.text import clip, format_time
from kubetrain_operator.runtime.client import ApiError, Body, Client, path_of

log = logging.getLogger(__name__)
_ORDINARY_REASONS = (None, "Starting", "Queued", "Resizing", "Suspending")
_SENTENCES = {Phase.RUNNING: "all pods are running", Phase.SUCCEEDED: "every replica has finished"}


class Events:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._line: asyncio.Queue[Body] = asyncio.Queue(maxsize=4096)

    def announce(self, job: Job, after: Status) -> None:
        before = job.status
        if (before.phase, before.reason, before.failures) == (after.phase, after.reason, after.failures):
            return
        reason = after.reason or after.phase.value
        message = clip(after.message or _SENTENCES.get(after.phase, reason), 1000)
        log.info("%s/%s: %s, %s: %r", job.namespace, job.name, after.phase.value, reason, message[:200])
        about = {"apiVersion": API_VERSION, "kind": KIND, "namespace": job.namespace, "name": job.name, "uid": job.uid}
        now = format_time(time.time(), "seconds")
        event = {
            "metadata": {"name": f"{job.name}.{time.time_ns():x}", "namespace": job.namespace},
            "involvedObject": about,
            "type": "Normal" if after.reason in _ORDINARY_REASONS else "Warning",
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
