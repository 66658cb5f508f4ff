"""What one check has found."""

from enum import Enum
from typing import NamedTuple


class Level(Enum):
    OK = "ok"
    UNKNOWN = "unknown"
    WARNING = "warning"
    """Some jobs will not work, or not as well as they could."""
    FAILED = "FAILED"
    """No job will."""


class Finding(NamedTuple):
    level: Level
    subject: str
    text: str
    way_out: str = ""
