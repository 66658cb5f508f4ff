"""`kubetrain logs`: all pods of a job, merged by time."""

import queue
import re
import sys
import threading
import time
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timezone
from operator import attrgetter
from typing import NamedTuple

from kubetrain.api.errors import MisconfigurationException
from kubetrain.api.names import TRAINER_CONTAINER
from kubetrain.api.times import parse_time
from kubetrain.cli.cluster.explain import describe_failure, headline
from kubetrain.cli.cluster.job import Job, fetch_job, pods_of, replica_of
from kubetrain.cli.cluster.kubectl import JOBS, ClusterError, Kubectl, Stream

_STAMP = re.compile(rb"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)(?:\.(\d{1,9}))?(Z|[-+]\d\d:\d\d) ")
MAX_FOLLOWED = 64  # Each takes a kubectl process.
_POLL_SECONDS = 1.0
_SORTING_SECONDS = 0.3  # How long a line waits for earlier ones from other pods.
_LAST_WORDS_SECONDS = 10
_PATIENCE_SECONDS = 300


class Line(NamedTuple):
    nanoseconds: int
    text: bytes
    source: "LogSource"

    @property
    def time(self) -> str:
        return datetime.fromtimestamp(self.nanoseconds / 1e9, timezone.utc).isoformat(timespec="milliseconds")


class LogSource:
    def __init__(self, pod: str, replica: int, container: str) -> None:
        self.pod, self.replica, self.container = pod, replica, container
        self.label = str(replica) if container == TRAINER_CONTAINER else f"{replica} {container}"
        self._latest = 0
        self._stream: Stream | None = None

    def read(self, kubectl: Kubectl, *, follow: bool, tail: int | None = None) -> Iterator[Line]:
        """The lines that have not been read before."""
        options = ["--timestamps", f"--container={self.container}", *["--follow"] * follow]
        if known := self._latest:
            since = datetime.fromtimestamp(known // 10**9, timezone.utc)
            options.append(f"--since-time={since:%Y-%m-%dT%H:%M:%SZ}")
        elif tail is not None:
            options.append(f"--tail={tail}")
        self._stream = kubectl.open("logs", self.pod, *options)
        with self._stream.reading() as lines:
            for line in lines:
                stamp = _STAMP.match(line)
                moment = _nanoseconds(stamp) if stamp else self._latest
                if moment <= known and known:  # --since-time goes by whole seconds, so some lines come again.
                    continue
                known, self._latest = 0, max(self._latest, moment)
                yield Line(self._latest, _as_last_drawn(line[stamp.end() if stamp else 0 :]), self)
            self._stream.check()

    def stop(self) -> None:
        if self._stream:
            self._stream.stop()


def _nanoseconds(stamp: re.Match[bytes]) -> int:
    seconds = parse_time((stamp[1] + stamp[3]).decode())
    return int(seconds) * 10**9 + int((stamp[2] or b"").ljust(9, b"0"))


def _as_last_drawn(text: bytes) -> bytes:
    """A progress bar draws over its own line, and would draw over our prefix too."""
    return next((part for part in reversed(text.rstrip(b"\n").split(b"\r")) if part.strip()), b"")


def logs(
    kubectl: Kubectl, name: str, replicas: Collection[int], tail: int | None, *, follow: bool, timestamps: bool
) -> int:
    job = fetch_job(kubectl, name)
    pods = job.spec.pod_count
    if any(replica >= pods for replica in replicas):
        raise MisconfigurationException(f"--replica: {name} has the replicas 0 to {pods - 1}.")
    if follow and len(replicas or range(pods)) > MAX_FOLLOWED:
        raise MisconfigurationException(f"At most {MAX_FOLLOWED} pods can be followed. Choose some with --replica.")
    merged = _Merged(kubectl, job, replicas, timestamps)
    try:
        is_whole = merged.print_so_far(tail)
        if follow:
            merged.follow()
    finally:
        merged.stop()
    return int(not is_whole and not follow)


class _Merged:
    def __init__(self, kubectl: Kubectl, job: Job, replicas: Collection[int], timestamps: bool) -> None:
        self._kubectl, self._job, self._replicas, self._timestamps = kubectl, job, replicas, timestamps
        self._sources: dict[tuple[str, str], LogSource] = {}
        self._whole: set[LogSource] = set()
        self._current_pods: dict[int, str] = {}
        self._arrivals: queue.Queue[Line | ClusterError | None] = queue.Queue(maxsize=10_000)
        self._is_stopped = threading.Event()

    def _look(self) -> dict[LogSource, bool]:
        """The containers that have started, and whether each has ended."""
        found = {}
        for pod in pods_of(self._kubectl, self._job):
            name, replica, status = pod["metadata"]["name"], replica_of(pod), pod["status"]
            trainer = [each for each in status.get("containerStatuses", ()) if each["name"] == TRAINER_CONTAINER]
            for container in (*status.get("initContainerStatuses", ()), *trainer):
                if container.get("containerID") and (not self._replicas or replica in self._replicas):
                    key = name, container["name"]
                    source = self._sources.setdefault(key, LogSource(name, replica, container["name"]))
                    found[source] = "terminated" in container["state"]
        return found

    def print_so_far(self, tail: int | None) -> bool:
        sources, problems = self._look(), []
        for failure in self._job.status.failures:
            if failure.pod and not self._replicas and all(source.pod != failure.pod for source in sources):
                print(f"Its log is gone with its pod: {describe_failure(failure)}", file=sys.stderr)
        if not sources:
            print(f"{headline(self._job)} No pod of it has a log.", file=sys.stderr)

        def read(source: LogSource) -> list[Line]:
            try:  # With a tail of 0 one line is read all the same, to know where to go on from.
                lines = list(source.read(self._kubectl, follow=False, tail=None if tail is None else max(tail, 1)))
            except ClusterError as error:
                if "(Forbidden)" in str(error):
                    raise
                problems.append(f"No log from pod {source.pod}: {error}")
                return []
            self._whole.update([source] * sources[source])
            return [] if tail == 0 else lines

        with ThreadPoolExecutor(8) as pool:
            self._print([line for lines in pool.map(read, sources) for line in lines])
        for problem in problems:
            print(problem, file=sys.stderr)
        return not problems

    def follow(self) -> None:
        threading.Thread(target=self._keep_up, daemon=True).start()
        while True:
            batch = [self._arrivals.get()]
            time.sleep(_SORTING_SECONDS)
            batch += [self._arrivals.get() for _ in range(self._arrivals.qsize())]
            self._print(each for each in batch if isinstance(each, Line))
            for each in batch:
                if isinstance(each, ClusterError):
                    raise each
                if each is None:
                    return

    def _keep_up(self) -> None:
        """Reads each container that appears, again if its stream breaks, until the job has ended or is gone."""
        readers: dict[LogSource, threading.Thread] = {}
        heard_at, ended_at = time.monotonic(), float("inf")
        while not self._is_stopped.is_set():
            try:
                # The job first: if it has ended, the pods seen after it are the last.
                body = self._kubectl.get(JOBS, self._job.name)
                sources = self._look()
            except ClusterError as error:
                if time.monotonic() - heard_at > _PATIENCE_SECONDS:
                    self._arrivals.put(error)
                    return
                time.sleep(2 * _POLL_SECONDS)
                continue
            heard_at = time.monotonic()
            readers = {source: reader for source, reader in readers.items() if reader.is_alive()}
            for source in sources.keys() - self._whole - readers.keys():
                readers[source] = threading.Thread(target=self._read, args=(source, sources[source]), daemon=True)
                readers[source].start()
            if body is None or body["metadata"]["uid"] != self._job.uid or Job.of(body).ended:
                ended_at = min(ended_at, heard_at) if self._arrivals.empty() else heard_at
                if not readers or heard_at - ended_at > _LAST_WORDS_SECONDS:  # A dead node's stream never ends.
                    self._arrivals.put(None)
                    return
            time.sleep(_POLL_SECONDS)

    def _read(self, source: LogSource, has_ended: bool) -> None:
        try:
            for line in source.read(self._kubectl, follow=not has_ended):
                self._arrivals.put(line)
        except ClusterError:
            return  # It is tried again for as long as its pod is there.
        self._whole.update([source] * has_ended)

    def _print(self, lines: Iterable[Line]) -> None:
        for line in sorted(lines, key=attrgetter("nanoseconds")):
            source, head = line.source, f"{line.time} " if self._timestamps else ""
            if self._current_pods.setdefault(source.replica, source.pod) != source.pod:
                self._current_pods[source.replica] = source.pod
                sys.stdout.buffer.write(f"{head}[{source.replica}] --- now in pod {source.pod} ---\n".encode())
            sys.stdout.buffer.write(f"{head}[{source.label}] ".encode() + line.text + b"\n")
        sys.stdout.buffer.flush()

    def stop(self) -> None:
        self._is_stopped.set()
        for source in list(self._sources.values()):
            source.stop()
