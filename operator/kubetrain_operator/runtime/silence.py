"""Finds a node that has died before Kubernetes does: its pods' peers miss them, and our own calls get no answer.

Only one node at a time. When several fall silent, the cause is more likely the network between, and giving them all
up could lose both copies of a snapshot.
"""

import asyncio
import time
from collections.abc import Collection, Mapping

from kubetrain_operator.model.pod import Pod

UNREACHABLE_SECONDS = 10.0
_CONNECT_SECONDS = 1.5
_MOST_CALLED = 32


async def unanswered_since(
    members: Mapping[int, Pod], absent: Collection[int], port: int, before: Mapping[str, float]
) -> dict[str, float]:
    """By UID, the monotonic time since which each pod on the node of the `absent` replicas has taken no call."""
    nodes = {members[each].node for each in absent if each in members}
    pods = [pod for pod in members.values() if pod.node in nodes and not pod.in_kueue]
    if len(nodes) != 1 or len(pods) > _MOST_CALLED:
        return {}
    began = time.monotonic()
    if any(await asyncio.gather(*(_answers(str(pod.ip), port) for pod in pods))):
        return {}
    return {pod.uid: before.get(pod.uid, began) for pod in pods}


async def _answers(address: str, port: int) -> bool:
    """The kernel does for a busy agent, and it refuses the call for one that has ended."""
    try:
        _, writer = await asyncio.wait_for(asyncio.open_connection(address, port), _CONNECT_SECONDS)
    except (OSError, asyncio.TimeoutError) as error:
        return isinstance(error, ConnectionRefusedError)
    writer.close()
    return True
