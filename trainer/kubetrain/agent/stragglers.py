"""Finds the rank that the others keep waiting for."""

import statistics
from collections.abc import Sequence

_LEAST_LEAD = 0.2
_FEWEST_LOOKS = 200
"""Ten seconds of them, at which that lead is four standard errors."""


def straggler_warning(looks_by_replica: Sequence[Sequence[tuple[int, int]]]) -> str | None:
    """Ranks keep in step, so the slow one is the one that is still at work when the others are found waiting."""
    looks = [(replica, *each) for replica, of_replica in enumerate(looks_by_replica) for each in of_replica]
    if len(looks) < 2 or not all(looks_by_replica) or min(total for _, _, total in looks) < _FEWEST_LOOKS:
        return None
    shares = [at_work / total for _, at_work, total in looks]
    rank = shares.index(max(shares))
    lead = shares[rank] - statistics.median(shares[:rank] + shares[rank + 1 :])
    if lead < _LEAST_LEAD:
        return None
    return (
        f"Rank {rank} (replica {looks[rank][0]}) is steadily slower than its peers, which wait for it. "
        "Check its node, its CPU limit and its data."
    )
