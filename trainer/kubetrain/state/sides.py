"""Lets only one side of a partition have the output, with no word from the operator.

The output keeps a chain of files, each of which names the pods that trained from then on. A round may begin only if one
of the pods in the last file is on its side, or the operator has given them all up. If other pods are to train, it first
adds a file, which only one side can make. The other side then finds none of its pods there.
"""

import itertools
import json
import time
from typing import NamedTuple

from kubetrain.api.errors import Outvoted
from kubetrain.state.storage import Storage

_FOLDER = ".sides"
_SECONDS_TO_WRITE = 2.0


class Side(NamedTuple):
    job: str
    training: frozenset[str]
    in_touch: frozenset[str]
    roster: frozenset[str]


def pod_name(replica: int, generation: int) -> str:
    """`generation` is the one in which the pod was made."""
    return f"{generation}-{replica}"


def take_side(storage: Storage, side: Side) -> None:
    while True:
        length, last = _last_in_chain(storage, side.job)
        if last.isdisjoint(side.in_touch) and not last.isdisjoint(side.roster):
            raise Outvoted(f"{storage.location} is with other pods of this job, which are out of reach.")
        if last == side.training:
            return
        try:
            storage.write(_name(side.job, length), [json.dumps(sorted(side.training)).encode()], must_be_new=True)
        except FileExistsError:
            continue
        return


def has_trained_last(storage: Storage, job: str, pod: str) -> bool:
    return pod in _last_in_chain(storage, job)[1]


def _last_in_chain(storage: Storage, job: str) -> tuple[int, frozenset[str]]:
    """The chain's length, and the pods in its last file. A listing may be stale, so the end is sought by name."""
    listed = sum(name.startswith(f"{job}-") for name in storage.names_in(_FOLDER))
    length = next(each for each in itertools.count(listed) if not storage.exists(_name(job, each)))
    for number in reversed(range(length)):
        deadline = time.monotonic() + _SECONDS_TO_WRITE
        while time.monotonic() < deadline:  # One that stays half written was never acted on.
            try:
                return length, frozenset(json.loads(storage.read_if_there(_name(job, number)) or b""))
            except ValueError:
                time.sleep(_SECONDS_TO_WRITE / 20)
    return length, frozenset()


def _name(job: str, number: int) -> str:
    return f"{_FOLDER}/{job}-{number:06d}"
