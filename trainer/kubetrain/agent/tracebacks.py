"""Why a user's program ended, from its exit code and the end of its output."""

import re
from dataclasses import replace
from typing import NamedTuple

from kubetrain.api import heartbeat
from kubetrain.api.faults import fault_of_exit, message_of, reason_of

_RANK_PREFIX = re.compile(r"\[rank([0-9]{1,9})\]: ?")  # torch puts it before each line of a traceback.
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_OF_A_LAUNCHER = re.compile(r"ChildFailedError|CalledProcessError|SignalException|ProcessExitedException")
_OF_AN_ASIDE = re.compile(r"Exception ignored|Error in atexit|Exception in thread")
_OF_A_CHAIN = re.compile(r"During handling of the above exception|The above exception was the direct cause")
_RECENT_LINES = 400
_QUOTED_LINES = 12


class _Traceback(NamedTuple):
    rank: int | None
    headline: str
    frames: list[str]
    is_aside: bool
    """It comes from a thread, a destructor or an exit handler, and so has ended no process."""


def fault_of(name: str, rank: int | None, exit_code: int, output: str) -> heartbeat.Fault:
    """`name` says what ended, and `exit_code` is negative for a signal."""
    lines = _lines(output)
    found = _tracebacks(lines[-_RECENT_LINES:]) if exit_code > 0 else []
    # A launcher's own traceback and a lost peer's are effects. Of the others, an early one may have been harmless.
    own = [each for each in found if not _OF_A_LAUNCHER.search(each.headline)]
    has_launcher, own = len(own) < len(found), [each for each in own if not each.is_aside] or own
    causes = [each for each in own if reason_of(each.headline) != heartbeat.PEER_LOST] if has_launcher else own
    fault = fault_of_exit(name, exit_code, f": {lines[-1]}" if lines else "", rank=rank)
    if cause := next(reversed(causes or own), None):
        rank, message = rank if cause.rank is None else cause.rank, message_of(cause.headline, cause.frames)
        return replace(fault, reason=reason_of(cause.headline), message=message, rank=rank)
    is_quoted = exit_code > 0 and len(lines) == 1
    return replace(fault, message=message_of(fault.message, [] if is_quoted else lines[-_QUOTED_LINES:]))


def ends_in_a_traceback(output: str) -> bool:
    lines = _lines(output)[-_RECENT_LINES:]
    found = _tracebacks(lines)
    return not all(each.is_aside for each in found) and lines[-1].endswith(found[-1].headline)


def aborted_stack(output: str) -> list[str]:
    """Where the main thread was when Python was aborted, innermost last. Python prints that thread last."""
    _, was_aborted, dump = output.rpartition("Fatal Python error: Aborted")
    threads = re.findall(r"\(most recent call first\):\n((?:  File .*\n)+)", dump) if was_aborted else []
    return threads[-1].splitlines()[::-1] if threads else []


def _lines(output: str) -> list[str]:
    """As a terminal would show them, with only the last state of a progress bar."""
    shown = (line.rstrip().rpartition("\r")[2] for line in _COLOUR.sub("", output).split("\n"))
    return [line for line in shown if line]


def _tracebacks(lines: list[str]) -> list[_Traceback]:
    """In the order in which they ended. Those of several ranks may be interleaved."""
    found: list[_Traceback] = []
    unfinished: dict[int | None, list[str]] = {}
    is_aside: dict[int | None, bool] = {}
    previous: dict[int | None, str] = {}
    for line in lines:
        prefix = _RANK_PREFIX.search(line)
        rank, text = (int(prefix[1]), line[prefix.end() :]) if prefix else (None, line)
        if text.endswith("Traceback (most recent call last):"):
            unfinished[rank], before = [], previous.get(rank, "")
            if not _OF_A_CHAIN.search(before):
                is_aside[rank] = bool(_OF_AN_ASIDE.search(before + text))
        elif rank in unfinished and text.startswith(" "):
            unfinished[rank].append(text)
        elif rank in unfinished and re.match(r"[A-Za-z_][\w.<>]*(:|$)", text):
            found.append(_Traceback(rank, text, unfinished.pop(rank), is_aside.get(rank, False)))
        previous[rank] = text
    return found
