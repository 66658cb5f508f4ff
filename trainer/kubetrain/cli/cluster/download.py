"""`kubetrain download`"""

from collections.abc import Callable, Sequence
from pathlib import Path

from tqdm import tqdm

from kubetrain.api.errors import MisconfigurationException
from kubetrain.api.location import LOCATION
from kubetrain.cli.cluster.follow import say
from kubetrain.client.archive import size_text
from kubetrain.client.connection import Connection
from kubetrain.client.download import check_paths, download_output, output_of
from kubetrain.client.jobs import fetch_job


def download(connect: Callable[[], Connection], given: str, paths: Sequence[str], to: Path | None) -> int:
    """`given` is a job, or an output whose job may be gone."""
    check_paths(paths)
    if "://" in given and not LOCATION.matches(given):
        raise MisconfigurationException(f"{given}: {LOCATION.advice}.")
    job = None if "://" in given else fetch_job(connect(), given)
    with tqdm(unit="B", unit_scale=True, unit_divisor=1024, disable=None, leave=False) as bar:
        done = download_output(connect, output_of(job) if job else given, job, paths, to, say, bar.update)
    print(f"Downloaded {done.count} file{'s' * (done.count != 1)} ({size_text(done.size)}) to {done.folder}.")
    return 0
