"""Reads log.jsonl."""

import contextlib
import json
from collections.abc import Callable
from typing import Any

from kubetrain.api.location import LOG_FILE, SCRIPT_LOG_FILE

LOG_FILES = (SCRIPT_LOG_FILE, LOG_FILE)


def log_from(read: Callable[[str], bytes | None]) -> bytes:
    """What a script has reported comes first, as its log.jsonl may be a file of its own."""
    return next(filter(None, map(read, LOG_FILES)), b"")


def parse_history(log: bytes) -> list[dict[str, Any]]:
    """Its rows. A line that is still being written, or that a crash has torn, is left out."""
    rows = []
    for line in log.split(b"\n"):
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(row := json.loads(line), dict):
                rows.append(row)
    return rows
