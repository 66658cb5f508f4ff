"""Which objects to make for a gang, and in what order."""

from collections.abc import Iterator
from typing import Any

from kubetrain.api.status import GangState
from kubetrain_operator.builders.network import agent_port, build_network_policy, build_pod_monitor, build_service
from kubetrain_operator.builders.pod import build_pod
from kubetrain_operator.builders.scheduling import build_pod_group
from kubetrain_operator.builders.secret import build_secret, secret_file
from kubetrain_operator.plan.actions import Action, Create, Restore
from kubetrain_operator.plan.replacement import to_make
from kubetrain_operator.plan.scene import Scene


def creations(scene: Scene) -> Iterator[Action]:
    job, gang = scene.job, scene.gang
    if gang.state in (GangState.CLOSED, GangState.FINISHING):
        return
    if scene.service_lost:
        yield Restore(build_service(job))
    is_new = gang.state is GangState.CREATING
    missing = [replica for replica, pod in enumerate(scene.members) if pod is None] if is_new else to_make(scene)
    if not missing or scene.backing_off:
        return
    if not is_new or not any(scene.members):
        yield from map(Create if is_new and not gang.equipped else Restore, _equipment(scene, is_new=is_new))
        if gang.pod_group:
            yield (Create if is_new else Restore)(build_pod_group(job, gang, _pod(scene, 0)))
    yield from (Create(_pod(scene, replica)) for replica in missing)


def _equipment(scene: Scene, *, is_new: bool) -> Iterator[dict[str, Any]]:
    """A replacement would wait for ever for a Secret that is gone."""
    job, gang, settings = scene.job, scene.gang, scene.settings
    if is_new:
        yield build_service(job)
        if settings.network_policy_peers is not None:
            yield build_network_policy(job, agent_port(gang), settings.network_policy_peers)
        if settings.pod_monitor:
            yield build_pod_monitor(job, settings.pod_monitor["labels"], settings.pod_monitor["spec"])
    if secret_file(job, gang):
        yield build_secret(job)


def _pod(scene: Scene, replica: int) -> dict[str, Any]:
    """The pods of one of Kueue's groups must be alike."""
    of_the_group = (pod.avoids for pod in scene.members if pod and pod.in_kueue)
    avoided = next(of_the_group, frozenset(each.name for each in scene.status.avoided_nodes))
    return build_pod(scene.job, scene.gang, replica, scene.status.image or "", scene.settings, avoided)
