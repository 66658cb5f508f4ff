"""`python -m kubetrain_operator`: wait for the lease, work until any part stops, then exit."""

import asyncio
import gc
import json
import logging
import os
import signal
import socket
import sys
from collections.abc import Coroutine
from typing import Any

from kubetrain.api.codec import decode
from kubetrain.api.errors import FieldError
from kubetrain_operator.builders.profile_check import check_profiles
from kubetrain_operator.model.settings import SETTINGS_VARIABLE, OperatorSettings
from kubetrain_operator.runtime.cache import Cache
from kubetrain_operator.runtime.client import HttpClient
from kubetrain_operator.runtime.complaints import poll_complaints
from kubetrain_operator.runtime.cost import CostMeter
from kubetrain_operator.runtime.events import Events
from kubetrain_operator.runtime.heartbeats import poll_heartbeats
from kubetrain_operator.runtime.lease import Lease, LeaseLost
from kubetrain_operator.runtime.queue import Queue
from kubetrain_operator.runtime.reconcile import Reconciler
from kubetrain_operator.runtime.server import start_server
from kubetrain_operator.runtime.watch import Watcher


async def run(settings: OperatorSettings) -> None:
    client = await HttpClient.connect()
    # Pods that are on their way up cause most events, and need us least.
    queue: Queue = Queue(gives_way=lambda uid: uid in cache.jobs and cache.jobs[uid].starting)
    cache: Cache = Cache(queue.add)
    events = Events(client)
    watcher = Watcher(client, cache, settings)
    # By the pod's name, so that a leader whose container restarts takes up its own lease at once.
    lease = Lease(client, settings.namespace, settings.lease, socket.gethostname())
    meter = CostMeter(settings.cost_labels)
    server = await start_server(cache, lease, watcher.synced, meter)
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)  # kopf takes the signal over, once it runs.

    async def work() -> None:
        await watcher.synced.wait()
        await queue.run(Reconciler(client, cache, settings, events.post_changes).reconcile)

    try:
        await _until_one_ends(stop.wait(), lease.acquire())
        if lease.held:
            parts = (
                lease.keep(),
                watcher.resync(),
                watcher.watch(),
                work(),
                poll_heartbeats(cache, queue),
                poll_complaints(client, cache),
                events.run(),
                meter.run(cache),
            )
            await _until_one_ends(stop.wait(), *parts)
    finally:
        await lease.release()
        await server.cleanup()
        await client.close()


async def _until_one_ends(*parts: Coroutine[Any, Any, object]) -> None:
    tasks = [asyncio.create_task(part) for part in parts]
    done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        if not task.cancelled():
            task.result()


def main() -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("kopf").setLevel(logging.WARNING)  # It would log each event.
    # The API server stores JSON 10,000 levels deep. One such job would end every watch and list that met it.
    sys.setrecursionlimit(25_000)
    if SETTINGS_VARIABLE not in os.environ:
        sys.exit(f"{SETTINGS_VARIABLE} is not set. Install the operator with its Helm chart, which sets it.")
    try:
        settings = decode(OperatorSettings, json.loads(os.environ[SETTINGS_VARIABLE]))
        check_profiles(settings.profiles)
    except FieldError as error:
        sys.exit(f"cannot use the chart's values: {error}")
    gc.freeze()  # Each full collection would spend a tenth of a second on what the imports have made.
    try:
        asyncio.run(run(settings))
    except LeaseLost as error:
        sys.exit(f"stopping: {error}")


if __name__ == "__main__":
    main()
