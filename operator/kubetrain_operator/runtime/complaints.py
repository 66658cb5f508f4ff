"""Reads what the kubelet says only in events: that a volume will not mount, or that a probe has ended a pod."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterable, Iterator

from kubetrain.api.names import TRAINER_CONTAINER
from kubetrain.api.times import parse_time
from kubetrain_operator.model.pod import Pod, Why
from kubetrain_operator.runtime.cache import Cache
from kubetrain_operator.runtime.client import ApiClient, ApiError, path_of

log = logging.getLogger(__name__)
_TICK = 0.5  # One pod each time, however many wait, since the API server scans all events to answer.
_INTERVAL = 5
_SIGNALLED = (137, 143)
_STALE_AFTER = 150  # The kubelet repeats a warning about every two minutes while its cause lasts.


async def poll_complaints(client: ApiClient, cache: Cache) -> None:
    asked_at: dict[str, float] = {}
    while True:
        await asyncio.sleep(_TICK)
        pods, now = {pod.uid: pod for pod in _slow_starters(cache)}, time.monotonic()
        asked_at = {uid: asked_at.get(uid, now) for uid in pods}
        cache.complaints = {uid: why for uid, why in cache.complaints.items() if uid in pods}
        uid = min(asked_at, key=asked_at.__getitem__, default=None)
        if uid is None or now - asked_at[uid] < _INTERVAL:
            continue
        asked_at[uid] = now
        try:
            why = await _latest_warning(client, pods[uid])
        except ApiError as error:
            log.info("cannot read events: %s", error)
            continue
        if cache.complaints.pop(uid, None) != why:
            cache.changed(str(pods[uid].owner))
        if why:
            cache.complaints[uid] = why


def _slow_starters(cache: Cache) -> Iterator[Pod]:
    for job in cache.jobs.values():
        if job.starting:
            yield from (pod for pod in cache.pods_of(job) if pod.being_set_up)


async def ended_by_probe(client: ApiClient, pods: Iterable[Pod | None]) -> frozenset[str]:
    """Their UIDs. In a pod's status, such an end looks like that by any other signal."""
    found = set()
    for pod in pods:
        if pod and pod.exit and pod.exit.code in _SIGNALLED and not (pod.delete_by or pod.disruption):
            selector = f"involvedObject.uid={pod.uid},involvedObject.fieldPath=spec.containers{{{TRAINER_CONTAINER}}}"
            with contextlib.suppress(ApiError):  # The pod is replaced all the same, with a vaguer reason.
                events = await client.request("GET", path_of("Event", pod.namespace), fieldSelector=selector)
                if {"Unhealthy", "Killing"} <= {event.get("reason") for event in events["items"]}:
                    found.add(pod.uid)
    return frozenset(found)


async def _latest_warning(client: ApiClient, pod: Pod) -> Why | None:
    selector = f"involvedObject.uid={pod.uid},type=Warning,source=kubelet"
    events = (await client.request("GET", path_of("Event", pod.namespace), fieldSelector=selector))["items"]
    dated = [(parse_time(event["lastTimestamp"]), Why.parse(event)) for event in events if event.get("lastTimestamp")]
    when, why = max(dated, key=lambda pair: pair[0], default=(0, None))
    return why if time.time() - when < _STALE_AFTER else None
