"""Tells the pods who is in the job, through an annotation that the kubelet turns into a file."""

from collections.abc import Iterator

from kubetrain.api.enums import TrainerState
from kubetrain.api.status import GangState
from kubetrain.api.times import parse_time
from kubetrain_operator.builders.membership import membership_text
from kubetrain_operator.plan.actions import Announce
from kubetrain_operator.plan.cleanup import all_retired_have_ended
from kubetrain_operator.plan.scene import Scene

# A busy kubelet can write the file from the pod as it was before a change, and then not again for over a minute.
# So the pods are touched a few more times, until they train. New pods need it less: their start has the same effect.
_REMINDERS_AFTER_REPLACEMENT = (1, 3, 9, 27)
_REMINDERS_AFTER_START = (9, 27)


def announcements(scene: Scene) -> Iterator[Announce]:
    gang, members = scene.gang, scene.members
    leader = members[0].ip if members[0] and _needs_leader(scene) else None
    # A new generation is news even with no leader yet: it breaks the others out of a collective with the lost pod.
    has_news = leader or gang.state is GangState.REPLACING or not _needs_leader(scene)
    if not has_news or not all_retired_have_ended(scene):
        return
    membership = membership_text(scene.job, gang, leader)
    due = sum(time <= scene.now for time in reminder_times(scene))
    reminder = f"{gang.generation}.{due}" if due else None
    for pod in members:
        if not (pod and pod.live and pod.membership):
            continue
        if pod.membership != membership or reminder not in (None, pod.reminder):
            yield Announce(pod, membership, reminder)


def reminder_times(scene: Scene) -> list[float]:
    gang = scene.gang
    since = gang.whole_at or gang.started_at
    if gang.state is not GangState.RUNNING or not since or not _needs_leader(scene):
        return []
    delays = _REMINDERS_AFTER_REPLACEMENT if gang.whole_at else _REMINDERS_AFTER_START
    times = [parse_time(since) + delay for delay in delays]
    # Long afterwards, a job that does not train is in a restart in place, and has no news to hear.
    return times if scene.status.state != TrainerState.RUNNING and scene.now < times[-1] + delays[-1] else []


def _needs_leader(scene: Scene) -> bool:
    return scene.job.spec.has_agent and scene.gang.replicas > 1
