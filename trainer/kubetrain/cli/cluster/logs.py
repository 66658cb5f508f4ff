"""`kubetrain logs`"""

import contextlib
import sys
from collections.abc import Collection

from kubetrain.api.errors import MisconfigurationException
from kubetrain.client.connection import Connection
from kubetrain.client.jobs import fetch_job
from kubetrain.client.logs import MAX_FOLLOWED, MergedLog


def logs(
    connection: Connection, name: str, replicas: Collection[int], tail: int | None, *, follow: bool, timestamps: bool
) -> int:
    job = fetch_job(connection, name)
    with contextlib.closing(MergedLog(connection, job, replicas, timestamps=timestamps)) as log:
        if follow and len(replicas or range(job.spec.pod_count)) > MAX_FOLLOWED:
            raise MisconfigurationException(f"At most {MAX_FOLLOWED} pods can be followed. Choose some with --replica.")
        text, problems = log.so_far(tail)
        _write(text)
        for problem in problems:
            connection.say(problem)
        for text in log.follow() if follow else ():
            _write(text)
    return int(bool(problems) and not follow)


def _write(text: bytes) -> None:
    sys.stdout.buffer.write(text)
    sys.stdout.buffer.flush()
