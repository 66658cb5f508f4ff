"""Keeps what a script or a command reports in its output, as a task's log is kept.

Rank 0 appends each report to a file on this machine, which outlives it. A thread here folds those into one line for
each iteration. A report of an earlier iteration shows that the program has gone back, and the later lines are dropped.

A program may write a log.jsonl of its own at any time. So the lines have another name, and are copied to that one only
when the program has finished without it.
"""

import contextlib
import json
import math
import os
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any, BinaryIO

from kubetrain.api.assignment import OUTPUT_VARIABLE
from kubetrain.api.errors import MisconfigurationException
from kubetrain.api.link import LOG_VARIABLE
from kubetrain.api.location import LOG_FILE, PLACE_KEYS, SCRIPT_LOG_FILE, is_in_object_store
from kubetrain.state.storage import Storage, chunks_of, open_storage

_PAUSE_SECONDS, _UPLOAD_SECONDS, _SECONDS_TO_CLOSE = 1.0, 30.0, 20.0
_BYTES_AT_ONCE, _TAIL_BYTES = 2**22, 2**14


class ScriptLog:
    def __init__(self, folder: Path) -> None:
        """`folder` is the agent's own."""
        self._location, self._folder = os.environ.get(OUTPUT_VARIABLE, ""), folder
        self._storage: Storage | None = None
        self._reports: Any = None
        self._thread = threading.Thread(target=self._keep_writing, name="log", daemon=True)
        self._writing, self._closed = threading.Lock(), threading.Event()
        self._is_published, self._upload_at, self._has_finished, self._has_warned = True, 0.0, False, False
        self._set_aside = b""

    def begin(self) -> dict[str, str]:
        """Before each start of rank 0. Returns its variables."""
        if self._location and not self._reports:
            with contextlib.suppress(OSError):  # A program runs without its log, too.
                self._reports = tempfile.NamedTemporaryFile(dir=self._folder, prefix="kubetrain-")  # noqa: SIM115
                self._thread.start()
        if not self._reports:
            return {}
        if self._writing.acquire(timeout=_PAUSE_SECONDS):
            with contextlib.suppress(OSError):
                self._make_way()
            self._writing.release()
        return {LOG_VARIABLE: self._reports.name}

    def close(self, *, has_finished: bool) -> None:
        self._has_finished = has_finished
        self._closed.set()
        if self._reports:
            self._thread.join(_SECONDS_TO_CLOSE)

    def _make_way(self) -> None:
        """Many scripts refuse an output that has files but no checkpoint, so there ours waits for the next report."""
        if not is_in_object_store(self._location):
            self._fold()
            if os.listdir(self._location) == [SCRIPT_LOG_FILE]:  # noqa: PTH208
                self._set_aside = (path := Path(self._location, SCRIPT_LOG_FILE)).read_bytes()
                path.unlink()
        if self._is_published:
            self._storage = None  # Another pod may have had rank 0 meanwhile.

    def _keep_writing(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._closed.wait(_PAUSE_SECONDS)
            try:
                with self._writing:
                    self._fold()
                    self._publish(is_last=is_last)
            except (OSError, MisconfigurationException) as error:
                if not self._has_warned:
                    print(f"kubetrain: {SCRIPT_LOG_FILE} cannot be written for now: {error}", file=sys.stderr)
                self._has_warned = True
        self._reports.close()

    def _fold(self) -> None:
        while True:
            start, lines = self._reports.tell(), self._reports.readlines(_BYTES_AT_ONCE)
            whole = [line for line in lines if line.endswith(b"\n")]
            self._reports.seek(start)  # Until they are written.
            if not whole:
                return
            if reports := [each for each in map(_parsed, whole) if each]:
                with self._opened() as file:
                    _add(file, reports)
            self._reports.seek(start + sum(map(len, whole)))

    def _opened(self) -> BinaryIO:
        if self._storage is None:
            storage = open_storage(self._location)
            if _is_copy(storage):  # That of an earlier finish would go stale.
                storage.remove(LOG_FILE)
            self._storage = storage
        path, self._is_published = self._storage.local_copy(SCRIPT_LOG_FILE), False
        if not path.exists():
            path.write_bytes(self._set_aside)
        self._set_aside = b""
        return path.open("r+b")

    def _publish(self, *, is_last: bool) -> None:
        if is_last and self._set_aside:
            self._opened().close()
        if self._storage and not self._is_published and (is_last or time.monotonic() >= self._upload_at):
            self._storage.publish(SCRIPT_LOG_FILE)
            self._is_published, self._upload_at = True, time.monotonic() + _UPLOAD_SECONDS
        if is_last and self._has_finished:
            storage = self._storage or open_storage(self._location)
            if storage.exists(SCRIPT_LOG_FILE) and not storage.exists(LOG_FILE):
                storage.write(LOG_FILE, chunks_of(storage.local_copy(SCRIPT_LOG_FILE)))


def _is_copy(storage: Storage) -> bool:
    if not (storage.exists(SCRIPT_LOG_FILE) and storage.exists(LOG_FILE)):
        return False
    ours = storage.read(SCRIPT_LOG_FILE)
    return storage.read(LOG_FILE, 0, len(ours) + 1) == ours


def _add(file: BinaryIO, reports: list[dict[str, Any]]) -> None:
    start, last = _last_row(file, min(each["iteration"] for each in reports))
    rows = [last] if last else []
    for report in reports:
        while rows and rows[-1]["iteration"] > report["iteration"]:
            rows.pop()
        elapsed = (rows[-1]["elapsed"] if rows else 0.0) + report["seconds"]
        if not (rows and rows[-1]["iteration"] == report["iteration"]):
            rows.append({"iteration": report["iteration"]})
        values = {name: each if math.isfinite(each) else None for name, each in report["values"].items()}
        rows[-1] |= {"epoch": report["epoch"], "elapsed": elapsed}
        rows[-1] |= {name: each for name, each in values.items() if name not in PLACE_KEYS}
    file.seek(start)
    file.writelines(json.dumps(row | {"elapsed": round(row["elapsed"], 3)}).encode() + b"\n" for row in rows)
    file.truncate()


def _last_row(file: BinaryIO, iteration: int) -> tuple[int, dict[str, Any] | None]:
    """The last that is no later than the iteration, and where it starts."""
    size, span = file.seek(0, os.SEEK_END), _TAIL_BYTES
    while True:
        first, start = file.seek(max(size - span, 0)), size
        for line in reversed(
            file.read(size - first).splitlines(True)[bool(first) :]
        ):  # The first may be a part of one.
            start -= len(line)
            if (row := _parsed(line)) and row["iteration"] <= iteration:
                return start, row
        if not first:
            return 0, None
        size, span = start, 2 * span


def _parsed(line: bytes) -> dict[str, Any] | None:
    """A crash or a full disk can leave a torn line."""
    with contextlib.suppress(ValueError):
        if isinstance(row := json.loads(line), dict) and "iteration" in row:
            return row
    return None
