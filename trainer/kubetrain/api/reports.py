"""How `report` in a script or a command reaches the pod's agent: as JSON, in datagrams on a Unix socket."""

from dataclasses import dataclass

from kubetrain.api.fields import MAX_INT32, described

REPORTS_VARIABLE = "KUBETRAIN_REPORTS"
"""The socket's path. Every process that the program starts inherits it."""
MAX_REPORT_BYTES = 32 * 1024


@dataclass(frozen=True, kw_only=True)
class Report:
    rank: int = described("The sender's `RANK`, or 0.", minimum=0, maximum=MAX_INT32)
    pid: int = described("Its process id.")
    values: dict[str, str] = described("Numbers by name. As text, since JSON has no NaN.", dict)
