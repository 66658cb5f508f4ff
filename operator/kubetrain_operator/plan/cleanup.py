"""Frees the pods that have no more work to do."""

from collections.abc import Iterator

from kubetrain.api.status import GangState
from kubetrain_operator.model.pod import KUEUE_FINALIZER, Pod
from kubetrain_operator.plan.actions import Action, Delete, Halt, RemoveFinalizer
from kubetrain_operator.plan.scene import Scene

OVERDUE_SECONDS = 20  # Past the grace period, for the kubelet to confirm that the containers are gone.


def give_up_at(pod: Pod) -> float | None:
    """When to stop waiting for a pod that is being deleted. A silent node has not even heard of the deletion."""
    if pod.delete_by is None or pod.delete_requested_at is None:
        return None
    return pod.delete_requested_at if pod.node_silent else pod.delete_by + OVERDUE_SECONDS


def _given_up(pod: Pod, now: float) -> bool:
    return (limit := give_up_at(pod)) is not None and now >= limit


def may_run(pod: Pod, now: float) -> bool:
    """One that was removed by force and lingers on a finalizer does not count."""
    return pod.live and not (_forced(pod) and _given_up(pod, now))


def in_the_way(scene: Scene) -> bool:
    return any(may_run(pod, scene.now) for pod in scene.pods)


def all_retired_have_ended(scene: Scene) -> bool:
    """Until then the other agents may be saving together with one that leaves, and a new generation would cut in."""
    return all(pod.exit or not may_run(pod, scene.now) for pod in scene.retired)


def remove_if_overdue(pod: Pod, now: float) -> Iterator[Action]:
    """Kueue lets a pod go only once it has ended, which a dead node never confirms. Until then it holds its quota."""
    if not (pod.live and _given_up(pod, now)):
        return
    if not _forced(pod):
        yield Delete(pod, force=True)
    elif KUEUE_FINALIZER in pod.finalizers:
        yield RemoveFinalizer(pod, KUEUE_FINALIZER)


def _forced(pod: Pod) -> bool:
    return pod.delete_by is not None and pod.delete_by == pod.delete_requested_at


def free_pods(scene: Scene) -> Iterator[Action]:
    members = {pod.name for pod in scene.members if pod}
    blamed = next((failure.pod for failure in reversed(scene.status.failures) if not failure.in_place), None)
    for pod in scene.pods:
        if pod.gone or (pod.name in members and scene.gang.state is not GangState.CLOSED):
            continue
        keeps_its_log = pod.name == blamed or (scene.job.ended and pod.name in members)
        if pod.delete_by is not None:
            yield from remove_if_overdue(pod, scene.now)
        elif pod.node_silent or not (keeps_its_log and (pod.started or pod.terminal)):
            yield Delete(pod)
        elif pod.live and pod.busy and not pod.halting:
            yield Halt(pod)
