"""What differs for a job that goes on with the pods that it has: one with `minReplicas` or `spares`."""

from kubetrain.api.heartbeat import MISCONFIGURED
from kubetrain.api.status import GangState
from kubetrain_operator.builders.scheduling import ELASTIC_UNDER_KUEUE
from kubetrain_operator.model import reasons
from kubetrain_operator.plan.gang import close_gang, make_later, note_roster, resize_gang
from kubetrain_operator.plan.outcomes import fail
from kubetrain_operator.plan.scene import Scene

_MOST_LEADERS, _FEWEST_LEADERS = 4, 2
_SECONDS_TO_RETRY = 10


def choose_leaders(scene: Scene) -> Scene:
    """A candidate stays one for its pod's life, and new ones come last, so that no new pod ends a round."""
    if not scene.has_roster or scene.gang.state is GangState.CLOSED:
        return scene
    roster = scene.roster
    leaders = [each for each in scene.gang.leaders if each in roster]
    for replica, pod in roster.items():
        if len(leaders) < _MOST_LEADERS and all(roster[each].node != pod.node for each in leaders):
            leaders.append(replica)
    leaders += [each for each in roster if each not in leaders][: max(_FEWEST_LEADERS - len(leaders), 0)]
    return note_roster(scene, leaders, len(roster))


def refuse_kueue(scene: Scene) -> Scene | None:
    """A namespace's default queue takes pods that name none."""
    if scene.job.spec.min_replicas and any(pod and pod.in_kueue for pod in scene.members):
        return fail(scene, MISCONFIGURED, f"spec.minReplicas: {ELASTIC_UNDER_KUEUE}")
    return None


def handle_scaling(scene: Scene) -> Scene | None:
    """An elastic job's fingerprint leaves `replicas` out."""
    gang, spec = scene.gang, scene.job.spec
    if gang.state is GangState.CLOSED or not scene.has_roster or gang.replicas == spec.pod_count:
        return None
    message = f"going from {gang.replicas - spec.spares} pods to {spec.replicas}"
    if gang.state is GangState.CREATING:
        return close_gang(scene, reasons.RESIZING, message)
    return resize_gang(scene, spec.pod_count).with_status(reason=reasons.RESIZING, message=message)


def handle_refusal(scene: Scene) -> Scene | None:
    """A quota that has room for enough pods holds up only the others."""
    refusal, gang = scene.refusal, scene.gang
    if refusal is None or not gang.flexible or gang.waiting_since or (refusal.final and not gang.started_at):
        return None
    if not (gang.started_at or scene.are_enough(pod is not None for pod in scene.members)):
        return None
    return make_later(scene, _SECONDS_TO_RETRY).with_status(reason=reasons.FAILED_CREATE, message=refusal.message)
