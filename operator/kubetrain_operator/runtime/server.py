"""Serves the probes and /metrics."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from aiohttp import web
from prometheus_client import generate_latest

from kubetrain_operator.runtime import instruments
from kubetrain_operator.runtime.cache import Cache
from kubetrain_operator.runtime.cost import CostMeter
from kubetrain_operator.runtime.lease import DURATION, Lease
from kubetrain_operator.runtime.metrics import JobMetrics

PORT = 8080
WATCH_PATIENCE = 120


def why_not_alive(cache: Cache, now: float) -> str | None:
    """Each write must come back as an event. A watch that owes one for long is dead, whatever its socket says."""
    silent = [kind for kind, since in cache.ahead_of_watch.items() if now - since > WATCH_PATIENCE]
    return f"the watch of {silent[0]}s has been silent for {WATCH_PATIENCE} s" if silent else None


def why_not_ready(lease: Lease, synced: asyncio.Event, now: float) -> str | None:
    """The standby is ready too, or a rollout would never end."""
    if lease.answered_at is None or now - lease.answered_at > DURATION:
        return "cannot read the lease"
    return "has not listed the jobs yet" if lease.held and not synced.is_set() else None


async def start_server(cache: Cache, lease: Lease, synced: asyncio.Event, meter: CostMeter) -> web.AppRunner:
    def probe(problem: Callable[[], str | None]) -> Callable[[web.Request], Awaitable[web.Response]]:
        async def answer(_: web.Request) -> web.Response:
            text = problem()
            return web.Response(status=503 if text else 200, text=text or "ok")

        return answer

    async def metrics(_: web.Request) -> web.Response:
        instruments.leader.set(lease.held)
        jobs = await asyncio.to_thread(generate_latest, JobMetrics(list(cache.jobs.values()), time.time()))
        text = generate_latest(instruments.REGISTRY) + generate_latest(meter) + jobs
        return web.Response(body=text, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})

    app = web.Application()
    app.router.add_get("/healthz", probe(lambda: why_not_alive(cache, time.monotonic())))
    app.router.add_get("/readyz", probe(lambda: why_not_ready(lease, synced, time.monotonic())))
    app.router.add_get("/metrics", metrics)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    await web.TCPSite(runner, port=PORT).start()
    return runner
