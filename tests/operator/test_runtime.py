"""The queue, the cache, the heartbeat reader and the probes."""

import asyncio
import time

import pytest

from kubetrain.api.heartbeat import Heartbeat
from kubetrain_operator.runtime.cache import Cache
from kubetrain_operator.runtime.heartbeats import fetch, new_session
from kubetrain_operator.runtime.queue import PROGRESS_PER_SECOND, Queue
from kubetrain_operator.runtime.server import WATCH_PATIENCE, why_not_alive
from tests.operator.world import TASK, World, job_body


async def run_queue(queue, reconcile, until):
    task = asyncio.create_task(queue.run(reconcile))
    try:
        while not until():
            assert not task.done()
            await asyncio.sleep(0.005)
    finally:
        task.cancel()


def test_events_during_a_pass_make_one_more_pass_and_never_a_second_at_once():
    queue, calls = Queue(), []

    async def reconcile(key):
        calls.append("begin")
        if len(calls) == 1:
            for _ in range(5):
                queue.add(key)
                await asyncio.sleep(0)
        calls.append("end")

    for _ in range(5):
        queue.add("job")
    asyncio.run(run_queue(queue, reconcile, lambda: len(calls) >= 4))
    assert calls == ["begin", "end", "begin", "end"]


def test_a_job_whose_pass_raises_is_tried_again_and_harms_no_other():
    queue, calls = Queue(), []

    async def reconcile(key):
        calls.append(key)
        if key != "good":
            raise RecursionError

    for key in [*map(str, range(40)), "good"]:
        queue.add(key)
    asyncio.run(run_queue(queue, reconcile, lambda: calls.count("0") >= 2))
    assert calls.count("good") == 1


def test_progress_keeps_to_its_budget_and_a_life_cycle_change_overtakes_it():
    queue, calls = Queue(), []

    async def reconcile(key):
        calls.append(key)
        if key == "2":
            queue.add("failed")

    for key in range(1000):
        queue.add_progress(str(key))
    started = time.monotonic()
    asyncio.run(run_queue(queue, reconcile, lambda: len(calls) >= 6))
    assert calls[:6] == ["0", "1", "2", "failed", "3", "4"]
    assert len(calls) - 1 <= (time.monotonic() - started) * PROGRESS_PER_SECOND


def test_in_a_backlog_jobs_that_are_starting_give_way():
    queue, calls = Queue(gives_way=lambda key: key == "starting"), []

    async def reconcile(key):
        calls.append(key)

    for key in ("starting", "failed", "new"):
        queue.add(key)
    asyncio.run(run_queue(queue, reconcile, lambda: len(calls) == 3))
    assert calls == ["failed", "new", "starting"]


def test_the_cache_takes_no_old_news_and_no_pod_from_another_namespace():
    cache, (pod, stranger) = Cache(lambda uid: None), World(TASK).pods
    cache.put("TrainingJob", job_body({**TASK, "replicas": 5}, resourceVersion="10"))
    cache.put("TrainingJob", job_body(TASK, resourceVersion="9", generation=0))
    stranger["metadata"]["namespace"] = "elsewhere"
    cache.put("Pod", stranger)
    cache.remove("Pod", pod)
    cache.put("Pod", pod)  # The answer to its creation, overtaken by the news of its deletion.
    (job,) = cache.jobs.values()
    assert job.spec.replicas == 5
    assert [pod.gone for pod in cache.pods_of(job)] == [True]


def test_a_list_removes_what_vanished_unseen_but_not_what_is_newer_than_itself():
    cache = Cache(lambda uid: None)
    for version in ("5", "15"):
        cache.put("TrainingJob", job_body(TASK, uid=version, resourceVersion=version))
    cache.keep_only("TrainingJob", None, set(), version=10)
    assert list(cache.jobs) == ["15"]


def test_the_operator_is_not_alive_while_a_watch_never_echoes_its_writes():
    cache, later = Cache(lambda uid: None), time.monotonic() + 2 * WATCH_PATIENCE
    cache.put("TrainingJob", job_body(TASK))
    assert why_not_alive(cache, time.monotonic()) is None
    assert "TrainingJob" in why_not_alive(cache, later)
    cache.put("TrainingJob", job_body(TASK), watched=True)
    assert why_not_alive(cache, later) is None


OK = b"HTTP/1.1 200 OK\r\n\r\n"


@pytest.mark.parametrize(
    ("answer", "then_for_ever", "expected"),
    [
        (OK + b'{"job": "x", "generation": 3}', None, Heartbeat(job="x", generation=3)),
        (OK + b'{"job": "x", "metrics": {"loss": "1\\n2"}}', None, Heartbeat(job="x")),
        (OK + b'{"job": "x"}', b" " * 65536, None),
        (OK + b"[" * 30000, None, None),
        (OK + b'{"progress": {"iteration": 1e400}}', None, None),
        pytest.param(OK, b"", None, marks=pytest.mark.slow),
        (b"HTTP/1.1 302 Found\r\nLocation: /heartbeat\r\n\r\n", None, None),
        (b"\xff" * 100, None, None),
    ],
    ids=["good", "not a number", "endless", "deep", "infinite", "silent", "redirect", "not HTTP"],
)
def test_a_hostile_heartbeat_is_no_heartbeat(answer, then_for_ever, expected):
    requests = []

    async def serve(reader, writer):
        requests.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(answer)
        while then_for_ever is not None and not writer.is_closing():
            writer.write(then_for_ever)
            await asyncio.sleep(0.01)
        writer.close()

    async def ask():
        server = await asyncio.start_server(serve, "127.0.0.1", 0)
        async with new_session() as session:
            beat = await fetch(session, "127.0.0.1", server.sockets[0].getsockname()[1])
        server.close()
        return beat

    assert asyncio.run(ask()) == expected
    assert len(requests) == 1
