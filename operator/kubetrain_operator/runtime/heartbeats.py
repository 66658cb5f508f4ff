"""Asks the leader of each running job for its heartbeat. No answer proves nothing: only the pod knows if it hangs."""

import asyncio
import time
from itertools import islice

import aiohttp

from kubetrain.api.assignment import AGENT_PORT
from kubetrain.api.enums import TrainerState
from kubetrain.api.heartbeat import MAX_BYTES, Heartbeat
from kubetrain.api.status import Gang, GangState
from kubetrain_operator.builders.names import pod_names
from kubetrain_operator.builders.network import agent_port
from kubetrain_operator.model.job import TrainingJob
from kubetrain_operator.model.pod import Pod
from kubetrain_operator.plan.observe import shows_training
from kubetrain_operator.runtime.cache import Cache
from kubetrain_operator.runtime.queue import PROGRESS_PER_SECOND, Queue
from kubetrain_operator.runtime.silence import UNREACHABLE_SECONDS, unanswered_since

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
    silences: dict[str, dict[str, float]] = {}
    async with new_session() as session:
        while True:
            await asyncio.sleep(_TICK)
            jobs, now = [job for job in cache.jobs.values() if _has_started(job)], time.monotonic()
            asked_at = {job.uid: asked_at.get(job.uid, float("-inf")) for job in jobs}
            silences = {job.uid: silences.get(job.uid, {}) for job in jobs}
            in_flight = {uid: task for uid, task in in_flight.items() if not task.done()}
            idle = sorted((job for job in jobs if job.uid not in in_flight), key=lambda job: asked_at[job.uid])
            waiting = [job for job in idle if _awaits_training(job)]
            training = [job for job in idle if now - asked_at[job.uid] >= _INTERVAL and not _awaits_training(job)]
            # Asking more often than we may write is no use, so jobs that train take turns.
            for job in waiting[:_WAITING_PER_TICK] + training[: int(PROGRESS_PER_SECOND * _TICK)]:
                asked_at[job.uid] = now
                in_flight[job.uid] = asyncio.create_task(_ask(session, cache, queue, job, silences[job.uid]))


def _awaits_training(job: TrainingJob) -> bool:
    return job.status.state != TrainerState.RUNNING


def _has_started(job: TrainingJob) -> bool:
    gang = job.status.gang
    return gang is not None and gang.state in (GangState.RUNNING, GangState.REPLACING, GangState.FINISHING)


async def _ask(
    session: aiohttp.ClientSession, cache: Cache, queue: Queue, job: TrainingJob, silences: dict[str, float]
) -> None:
    gang = job.status.gang
    assert gang
    running = {pod.name: pod for pod in cache.pods_of(job) if pod.running and pod.ip}
    members = {replica: running[name] for replica, name in enumerate(pod_names(job, gang)) if name in running}
    answers = await _answers_of(session, job, gang, members, cache.heartbeats.get(job.uid))
    leading = [beat for replica, beat in answers.items() if _speaks_for_the_job(gang, replica, beat)]
    beat = max(leading, key=shows_training, default=None)
    if beat and job.uid in cache.jobs and cache.heartbeats.get(job.uid) != beat:
        cache.heartbeats[job.uid] = beat
        changes_state = _awaits_training(job) == shows_training(beat) or beat.state == TrainerState.FINISHED
        if job.spec.has_agent and changes_state:
            queue.add(job.uid)  # It does not wait in line with progress.
        else:
            queue.add_progress(job.uid)
    absent = {replica for each in answers.values() for replica in each.absent}
    silent = await unanswered_since(members, absent, agent_port(gang), silences) if absent else {}
    silences.clear()
    silences.update(silent)
    dead = frozenset(uid for uid, since in silent.items() if time.monotonic() - since >= UNREACHABLE_SECONDS)
    if job.uid in cache.jobs and dead != cache.unreachable.get(job.uid, frozenset()):
        cache.unreachable[job.uid] = dead
        queue.add(job.uid)


async def _answers_of(
    session: aiohttp.ClientSession, job: TrainingJob, gang: Gang, members: dict[int, Pod], last: Heartbeat | None
) -> dict[int, Heartbeat]:
    """By replica. Others are asked only if the last to have led gives no answer, or may lead no more."""

    async def answer_of(replica: int) -> dict[int, Heartbeat]:
        beat = await fetch(session, str(members[replica].ip), agent_port(gang)) if replica in members else None
        # The address may have passed to another job's pod.
        return (
            {replica: beat} if beat and beat.job == job.uid and beat.generation >= gang.generation_of(replica) else {}
        )

    led = last.lineup.leader if last and last.lineup else None
    first = led if led is not None and led in gang.leaders else next(iter(gang.leaders), 0)
    answers = await answer_of(first)
    if (beat := answers.get(first)) and (not gang.leaders or (beat.lineup and shows_training(beat))):
        return answers
    elsewhere = (each for each, pod in members.items() if first in members and pod.node != members[first].node)
    others = [each for each in gang.leaders or islice(elsewhere, job.spec.has_agent) if each != first]
    for each in await asyncio.gather(*map(answer_of, others)):
        answers |= each
    return answers


def _speaks_for_the_job(gang: Gang, replica: int, beat: Heartbeat) -> bool:
    return (beat.lineup is not None and beat.lineup.leader == replica) if gang.leaders else replica == 0
