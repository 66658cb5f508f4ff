from typing import NamedTuple

PASSED, FAILED, SKIPPED = "passed", "FAILED", "skipped"


class Row(NamedTuple):
    check: str
    verdict: str
    detail: str = ""


def verdict(holds: bool) -> str:
    return PASSED if holds else FAILED
