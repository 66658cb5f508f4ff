"""Which nodes a job keeps off, and for how long.

A device's own error is believed, unless the same one follows the job to another node or too many nodes have had it:
then it is the program's. A node that is only suspected is trusted again if the fault follows the pod, or if the pod has
nowhere else to go. A node that has just gone silent is avoided until Kubernetes has had time to notice.
"""

from collections.abc import Iterator
from dataclasses import replace

from kubetrain.api.heartbeat import CORRUPTION, DEVICE_FAILED
from kubetrain.api.status import AvoidedNode, Failure, GangState
from kubetrain.api.times import format_time, parse_time
from kubetrain_operator.model import reasons
from kubetrain_operator.model.pod import Pod
from kubetrain_operator.plan.blame import Blame, Kind
from kubetrain_operator.plan.gang import close_gang, keep_nodes, rename_pods
from kubetrain_operator.plan.scene import Scene

_SECONDS_TO_MEND = 24 * 3600.0
_SECONDS_TO_BE_MISSED = 45.0
_SECONDS_TO_FIND_ROOM = 20.0


def presume_silent(scene: Scene) -> Scene:
    """Marks pods as Kubernetes is about to: those that neither their peers nor we can reach."""
    lost = {each.name for each in scene.status.avoided_nodes if each.reason == reasons.NODE_LOST}
    silent = scene.unreachable | {pod.uid for pod in scene.retired if pod.node in lost} if lost else scene.unreachable
    pods = [replace(pod, node_silent=True) if pod.uid in silent else pod for pod in scene.pods] if silent else None
    return replace(scene, pods=pods) if pods else scene


def doubt_device_faults(scene: Scene, blames: dict[int, Blame]) -> dict[int, Blame]:
    """One that is the program's after all counts as any other failure does, and its node is not blamed."""
    of_devices = {replica: each for replica, each in blames.items() if each.leaves_node and each.kind < Kind.PROGRAM}
    failures = [*scene.status.failures, *(each.failure for each in of_devices.values())]
    are_too_many = len(_blamed(scene) | {each.failure.node for each in of_devices.values()}) > _most_blamed(scene)
    doubted = dict(blames)
    for replica, blame in of_devices.items():
        has_nowhere_else = (pod := scene.members[replica]) is not None and pod.node in pod.avoids
        if are_too_many or has_nowhere_else or any(_has_followed(blame.failure, each) for each in failures):
            doubted[replica] = replace(blame, kind=Kind.PROGRAM, leaves_node=False)
    return doubted


def avoid_nodes(scene: Scene, blames: dict[int, Blame]) -> Scene:
    avoided = {each.name: each for each in scene.status.avoided_nodes}
    for replica, blame in blames.items():
        pod, failure = scene.members[replica], blame.failure
        is_blamed = blame.leaves_node and (blame.kind < Kind.PROGRAM or len(_blamed(scene)) < _most_blamed(scene))
        # Kubernetes marks a dead node's pods a moment before it taints the node.
        is_lost = pod and (pod.uid in scene.unreachable or (pod.node_silent and scene.job.spec.min_replicas))
        if pod and pod.node and (is_blamed or (is_lost and pod.node not in avoided)):
            reason, since = failure.reason if is_blamed else reasons.NODE_LOST, format_time(scene.now, "seconds")
            avoided[pod.node] = AvoidedNode(
                name=pod.node, reason=reason, since=since, rank=failure.rank, iteration=failure.iteration
            )
    return scene.with_status(avoided_nodes=list(avoided.values()))


def reconsider_nodes(scene: Scene) -> Scene:
    if not (avoided := scene.status.avoided_nodes):
        return scene
    cleared = [each for each in avoided if _is_cleared(scene, each)]
    scene = keep_nodes(scene) if any(map(_is_suspected, cleared)) else scene
    kept = [each for each in avoided if each not in cleared and scene.now < _expiry_of(each)]
    return scene.with_status(avoided_nodes=kept)


def remake_held_back(scene: Scene) -> Scene | None:
    """A pod's affinity cannot change, so one that waits while it keeps off a node for no reason is made anew."""
    avoided, state = {each.name for each in scene.status.avoided_nodes}, scene.gang.state
    waiting = [at for at, pod in enumerate(scene.members) if pod and _waits(pod) and not pod.avoids <= avoided]
    if not waiting or state is GangState.CLOSED:
        return None
    if state in (GangState.CREATING, GangState.STARTING):
        return close_gang(scene, reasons.STARTING, "replacing the pods, as they may use a node again")
    return rename_pods(scene, waiting)


def times_to_reconsider(scene: Scene) -> Iterator[float]:
    for each in scene.status.avoided_nodes:
        yield _expiry_of(each)
        if _is_suspected(each):
            yield parse_time(each.since) + _SECONDS_TO_FIND_ROOM


def _is_cleared(scene: Scene, node: AvoidedNode) -> bool:
    failures, since = scene.status.failures, parse_time(node.since)
    if not _is_suspected(node):
        blamed = Failure(reason=node.reason, node=node.name, iteration=node.iteration)
        return any(_has_followed(blamed, each) for each in failures)
    later = [each for each in failures if each.time and parse_time(each.time) >= since]
    if any(
        (each.reason, each.rank) == (node.reason, node.rank) and each.node not in (None, node.name) for each in later
    ):
        return True
    has_no_room = any(pod and _waits(pod) and pod.waiting and node.name in pod.avoids for pod in scene.members)
    return has_no_room and scene.now >= since + _SECONDS_TO_FIND_ROOM


def _has_followed(one: Failure, other: Failure) -> bool:
    is_alike = one.iteration is not None and (one.reason, one.iteration) == (other.reason, other.iteration)
    return is_alike and other.node not in (None, one.node)


def _waits(pod: Pod) -> bool:
    return pod.live and not (pod.node or pod.gates or pod.in_kueue)


def _is_suspected(node: AvoidedNode) -> bool:
    return node.reason not in (DEVICE_FAILED, CORRUPTION, reasons.NODE_LOST)


def _expiry_of(node: AvoidedNode) -> float:
    return parse_time(node.since) + (_SECONDS_TO_BE_MISSED if node.reason == reasons.NODE_LOST else _SECONDS_TO_MEND)


def _blamed(scene: Scene) -> set[str | None]:
    return {each.name for each in scene.status.avoided_nodes if each.reason != reasons.NODE_LOST}


def _most_blamed(scene: Scene) -> int:
    return 2 + scene.gang.replicas // 4
