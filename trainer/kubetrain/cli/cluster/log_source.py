"""The log of one container, which can be read again from where it broke off."""

import re
from collections.abc import Iterator
from datetime import datetime, timezone
from typing import NamedTuple

from kubetrain.api.names import TRAINER_CONTAINER
from kubetrain.cli.cluster.kubectl import Kubectl, Stream

_STAMP = re.compile(rb"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)(?:\.(\d{1,9}))?(Z|[-+]\d\d:\d\d) ")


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
    seconds = datetime.fromisoformat((stamp[1] + stamp[3]).decode().replace("Z", "+00:00")).timestamp()
    return int(seconds) * 10**9 + int((stamp[2] or b"").ljust(9, b"0"))


def _as_last_drawn(text: bytes) -> bytes:
    """A progress bar draws over its own line, and would draw over our prefix too."""
    return next((part for part in reversed(text.rstrip(b"\n").split(b"\r")) if part.strip()), b"")
