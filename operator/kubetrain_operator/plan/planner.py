"""One pass over one job: its next status, what to do once that is written, and when to look again."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from kubetrain.api.status import GangState, Status
from kubetrain_operator.builders.network import build_network_policy, build_service
from kubetrain_operator.builders.pod import build_pod
from kubetrain_operator.model.text import parse_time
from kubetrain_operator.plan import faults, lifecycle, replacement, startup
from kubetrain_operator.plan.actions import Action, Create, Delete, DeleteJob
from kubetrain_operator.plan.announcing import announcements, reminder_times
from kubetrain_operator.plan.cleanup import free_pods, give_up_at, is_overdue
from kubetrain_operator.plan.goodput import account_for_time
from kubetrain_operator.plan.ledger import note_ledger
from kubetrain_operator.plan.losses import note_lost_work
from kubetrain_operator.plan.observe import note_heartbeat, note_pods
from kubetrain_operator.plan.scene import Scene
from kubetrain_operator.plan.summary import summarise

MAX_ACTIONS = 32  # A large job then takes turns with the others. Each action brings on the next pass.

# In order of precedence. The first that has something to say decides.
_POLICIES = (
    lifecycle.refuse_unusable,
    lifecycle.handle_success,
    lifecycle.handle_deadline,
    lifecycle.handle_suspend,
    startup.handle_timeout,
    lifecycle.start_next_generation,
    lifecycle.handle_change,
    lifecycle.handle_moved_branch,
    replacement.release_the_others,
    replacement.handle_refusal,
    startup.handle_refusal,
    replacement.rename_half_made,
    startup.abandon_half_made,
    faults.handle_failure,
    startup.release_half_gang,
    replacement.describe,
    startup.describe,
)


@dataclass(frozen=True)
class NextStep:
    status: Status
    actions: list[Action]
    wake_at: float | None


def plan(scene: Scene) -> NextStep:
    if scene.job.deleting:  # The garbage collector takes it from here, but would wait for ever on a dead node.
        forced: list[Action] = [Delete(pod, force=True) for pod in scene.pods if is_overdue(pod, scene.now)]
        return NextStep(scene.status, forced[:MAX_ACTIONS], _next(scene, (give_up_at(p) for p in scene.pods if p.live)))
    scene = note_lost_work(note_ledger(note_heartbeat(note_pods(scene))))
    restarts_before = scene.status.restarts
    if not scene.job.ended:
        scene = next(filter(None, (policy(scene) for policy in _POLICIES)))
    scene = account_for_time(lifecycle.run_deadline_clock(scene), restarted=scene.status.restarts > restarts_before)
    return NextStep(summarise(scene), list(islice(_actions(scene), MAX_ACTIONS)), _next(scene, _times(scene)))


def _next(scene: Scene, times: Iterator[float | None]) -> float | None:
    return min((time for time in times if time is not None and time > scene.now), default=None)


def _actions(scene: Scene) -> Iterator[Action]:
    job, gang, members = scene.job, scene.gang, scene.members
    if (expiry := lifecycle.expires_at(scene)) is not None and scene.now >= expiry:
        yield DeleteJob()
        return
    yield from free_pods(scene)
    image = scene.status.image or ""
    if gang.state is GangState.CREATING:
        if not any(members):
            yield Create(build_service(job))
            if scene.settings.network_policy_peers is not None:
                yield Create(build_network_policy(job, scene.settings.network_policy_peers))
        for replica in (replica for replica, pod in enumerate(members) if pod is None):
            yield Create(build_pod(job, gang, replica, image, scene.settings))
    elif gang.state in (GangState.STARTING, GangState.RUNNING, GangState.REPLACING):
        for replica in replacement.to_make(scene):
            yield Create(build_pod(job, gang, replica, image, scene.settings))
        yield from announcements(scene)


def _times(scene: Scene) -> Iterator[float | None]:
    """Each moment at which the plan can change with no event."""
    gang = scene.gang
    yield lifecycle.expires_at(scene)
    yield from (give_up_at(pod) for pod in scene.pods if pod.live)
    if scene.job.ended:
        return
    yield lifecycle.deadline_at(scene)
    yield startup.timeout_at(scene)
    yield startup.release_at(scene)
    yield replacement.release_at(scene)
    yield lifecycle.stragglers_end_at(scene)
    yield from reminder_times(scene)
    if gang.retry_at:
        yield parse_time(gang.retry_at)
    if gang.suspected_at and gang.state is not GangState.CLOSED:
        yield from (parse_time(gang.suspected_at) + seconds for seconds in faults.PATIENCE.values())
