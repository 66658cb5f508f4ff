"""One pass over one job: its next status, what to do once that is written, and when to look again."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from kubetrain.api.status import GangState, Status
from kubetrain.api.times import parse_time
from kubetrain_operator.builders.scheduling import pod_group_identity
from kubetrain_operator.model.job import changes_the_spec
from kubetrain_operator.plan import defaults, faults, flexible, lifecycle, nodes, replacement, startup
from kubetrain_operator.plan.actions import Action, DeleteJob, DeletePodGroup, SuspendJob
from kubetrain_operator.plan.announcing import announcements, reminder_times
from kubetrain_operator.plan.cleanup import free_pods, give_up_at, in_the_way, remove_if_overdue
from kubetrain_operator.plan.creating import creations
from kubetrain_operator.plan.goodput import account_for_time
from kubetrain_operator.plan.ledger import note_ledger
from kubetrain_operator.plan.losses import note_lost_work
from kubetrain_operator.plan.observe import note_heartbeat, note_pods
from kubetrain_operator.plan.scene import Scene
from kubetrain_operator.plan.summary import summarise

MAX_ACTIONS = 256  # A large job then takes turns with the others. Each action brings on the next pass.

# In order of precedence. The first that has something to say decides.
_POLICIES = (
    lifecycle.refuse_unusable,
    lifecycle.handle_success,
    lifecycle.handle_deadline,
    defaults.pin_profile,
    lifecycle.handle_deactivation,
    lifecycle.handle_suspend,
    startup.handle_timeout,
    defaults.pin_claimed_gpus,
    lifecycle.start_next_generation,
    lifecycle.handle_change,
    flexible.refuse_kueue,
    flexible.handle_scaling,
    lifecycle.handle_moved_branch,
    replacement.release_the_others,
    flexible.handle_refusal,
    replacement.handle_refusal,
    startup.handle_refusal,
    replacement.rename_half_made,
    startup.abandon_half_made,
    faults.handle_failure,
    nodes.remake_held_back,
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
        forced = [action for pod in scene.pods for action in remove_if_overdue(pod, scene.now)]
        return NextStep(scene.status, forced[:MAX_ACTIONS], _next(scene, (give_up_at(p) for p in scene.pods if p.live)))
    scene = note_lost_work(note_ledger(note_heartbeat(note_pods(nodes.presume_silent(scene)))))
    before = scene.status
    if not scene.job.ended:
        scene = next(filter(None, (policy(scene) for policy in _POLICIES)))
    scene = flexible.choose_leaders(nodes.reconsider_nodes(scene))
    scene = account_for_time(lifecycle.run_deadline_clock(scene), restarted=scene.status.restarts > before.restarts)
    actions = [] if changes_the_spec(before, scene.status) else list(islice(_actions(scene), MAX_ACTIONS))
    return NextStep(summarise(scene), actions, _next(scene, _times(scene)))


def _next(scene: Scene, times: Iterator[float | None]) -> float | None:
    return min((time for time in times if time is not None and time > scene.now), default=None)


def _actions(scene: Scene) -> Iterator[Action]:
    job, gang = scene.job, scene.gang
    if (expiry := lifecycle.expires_at(scene)) is not None and scene.now >= expiry:
        yield DeleteJob()
        return
    yield from free_pods(scene)
    yield from creations(scene)
    if gang.state in (GangState.STARTING, GangState.RUNNING, GangState.REPLACING):
        yield from announcements(scene)
    if gang.deactivated and not job.ended:
        yield SuspendJob()
    # A group with no pods would keep its share of the scheduler's queue.
    if gang.state is GangState.CLOSED and gang.pod_group and not in_the_way(scene):
        yield DeletePodGroup(pod_group_identity(job, gang))


def _times(scene: Scene) -> Iterator[float | None]:
    """Each moment at which the plan can change with no event."""
    gang = scene.gang
    yield lifecycle.expires_at(scene)
    yield from (give_up_at(pod) for pod in scene.pods if pod.live)
    yield from nodes.times_to_reconsider(scene)
    if scene.job.ended:
        return
    yield lifecycle.deadline_at(scene)
    yield defaults.look_again_at(scene)
    yield startup.timeout_at(scene)
    yield startup.release_at(scene)
    yield replacement.release_at(scene)
    yield lifecycle.stragglers_end_at(scene)
    yield from reminder_times(scene)
    if gang.retry_at:
        yield parse_time(gang.retry_at)
    if gang.suspected_at and gang.state is not GangState.CLOSED:
        yield from (parse_time(gang.suspected_at) + seconds for seconds in faults.PATIENCE.values())
