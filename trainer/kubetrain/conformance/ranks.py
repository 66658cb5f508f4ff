"""Runs a function on several real ranks, forked from a warm parent."""

from collections.abc import Callable
from typing import TypeVar

import cloudpickle

from kubetrain.agent.forks import warm_up
from kubetrain.training.launch import RankError, call_on_ranks

T = TypeVar("T")


class RankFailed(RuntimeError):
    """A rank has raised, died or hung."""


def on_ranks(function: Callable[[], T], replicas: int, devices: int = 1, *, timeout: float = 300) -> list[T]:
    """Each rank's result. Ranks that wait for a failed one, or past the timeout, are killed."""
    forks = warm_up(replicas * devices)
    try:
        return call_on_ranks(cloudpickle.dumps(function), replicas, devices, forks=forks, timeout=timeout)
    except RankError as failure:
        raise RankFailed(f"rank {failure.fault.rank} failed: {failure.trace or 'it died'}") from None
    except TimeoutError as error:
        raise RankFailed(str(error)) from None
