"""Reads log.jsonl."""

import contextlib
import json
from typing import Any


def parse_history(log: bytes) -> list[dict[str, Any]]:
    """Its rows. A line that is still being written, or that a crash has torn, is left out."""
    rows = []
    for line in log.split(b"\n"):
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(row := json.loads(line), dict):
                rows.append(row)
    return rows
