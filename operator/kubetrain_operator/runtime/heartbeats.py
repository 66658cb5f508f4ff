"""Asks replica 0 of each running job for its heartbeat. No answer means nothing: only the pod knows if it hangs."""

import asyncio
import time
from collections.abc import Iterator

import aiohttp

from kubetrain.api.assignment import AGENT_PORT
from kubetrain.api.enums import TrainerState
from kubetrain.api.heartbeat import MAX_BYTES, Heartbeat
from kubetrain.api.status import GangState
from kubetrain_operator.builders.names import pod_names
from kubetrain_operator.builders.network import agent_port
from kubetrain_operator.model.job import TrainingJob
from kubetrain_operator.plan.observe import shows_training
from kubetrain_operator.runtime.cache import Cache
from kubetrain_operator.runtime.queue import PROGRESS_PER_SECOND, Queue

_TICK = 0.5
_INTERVAL = 1.0
_WAITING_PER_TICK = 50
_MOST_BRACKETS = 1000  # Thousands of nested ones would take half a second to refuse.
_TIMEOUT = aiohttp.ClientTimeout(total=3)


def new_session() -> aiohttp.ClientSession:
    # No limit on connections, or a few silent pods could use them all up. There is at most one for each job.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    return aiohttp.ClientSession(
        connector=connector, timeout=_TIMEOUT, auto_decompress=False, cookie_jar=aiohttp.DummyCookieJar()
    )


async def fetch(session: aiohttp.ClientSession, ip: str, port: int = AGENT_PORT) -> Heartbeat | None:
    """The pod runs the user's code, so the answer may be anything: endless, slow, or a redirect."""
    host = f"[{ip}]" if ":" in ip else ip
    try:
        async with session.get(f"http://{host}:{port}/heartbeat", allow_redirects=False) as response:
            data = b""
            while len(data) <= MAX_BYTES and (chunk := await response.content.read(MAX_BYTES + 1 - len(data))):
                data += chunk
            shallow = data.count(b"[") + data.count(b"{") <= _MOST_BRACKETS
            return Heartbeat.parse(data) if response.status == 200 and shallow else None
    except (aiohttp.ClientError, asyncio.TimeoutError, OSError, ValueError):
        return None


async def poll_heartbeats(cache: Cache, queue: Queue) -> None:
    asked_at: dict[str, float] = {}
    in_flight: dict[str, asyncio.Task[None]] = {}
    async with new_session() as session:
        while True:
            await asyncio.sleep(_TICK)
            leaders, now = list(_leaders(cache)), time.monotonic()
            asked_at = {job.uid: asked_at.get(job.uid, float("-inf")) for job, _ in leaders}
            in_flight = {uid: task for uid, task in in_flight.items() if not task.done()}
            idle = sorted((pair for pair in leaders if pair[0].uid not in in_flight), key=lambda p: asked_at[p[0].uid])
            waiting = [(job, ip) for job, ip in idle if _awaits_training(job)]
            due = [(job, ip) for job, ip in idle if now - asked_at[job.uid] >= _INTERVAL]
            training = [(job, ip) for job, ip in due if not _awaits_training(job)]
            # Asking more often than we may write is no use, so jobs that train take turns.
            for job, ip in waiting[:_WAITING_PER_TICK] + training[: int(PROGRESS_PER_SECOND * _TICK)]:
                asked_at[job.uid] = now
                in_flight[job.uid] = asyncio.create_task(_ask(session, cache, queue, job, ip))


def _awaits_training(job: TrainingJob) -> bool:
    return job.status.state != TrainerState.RUNNING


def _leaders(cache: Cache) -> Iterator[tuple[TrainingJob, str]]:
    for job in cache.jobs.values():
        gang = job.status.gang
        if gang and gang.state in (GangState.RUNNING, GangState.REPLACING, GangState.FINISHING):
            name = pod_names(job, gang)[0]
            yield from ((job, pod.ip) for pod in cache.pods_of(job) if pod.name == name and pod.running and pod.ip)


async def _ask(session: aiohttp.ClientSession, cache: Cache, queue: Queue, job: TrainingJob, ip: str) -> None:
    gang = job.status.gang
    beat = gang and await fetch(session, ip, agent_port(gang))
    if not beat or not gang or beat.job != job.uid or beat.generation < gang.generation_of(0):
        return  # The address may have passed to another job's pod.
    if job.uid in cache.jobs and cache.heartbeats.get(job.uid) != beat:
        cache.heartbeats[job.uid] = beat
        changes_state = _awaits_training(job) == shows_training(beat) or beat.state == TrainerState.FINISHED
        if job.spec.has_agent and changes_state:
            queue.add(job.uid)  # It does not wait in line with progress.
        else:
            queue.add_progress(job.uid)
