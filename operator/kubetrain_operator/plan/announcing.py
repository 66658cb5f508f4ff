"""Tells the pods who is in the job, through an annotation that the kubelet turns into a file."""

from collections.abc import Iterator

from kubetrain.api.assignment import Candidate
from kubetrain.api.enums import TrainerState
from kubetrain.api.status import GangState
from kubetrain.api.times import parse_time
from kubetrain_operator.builders.membership import membership_text
from kubetrain_operator.builders.network import agent_port
from kubetrain_operator.model.pod import Pod
from kubetrain_operator.plan.actions import Announce
from kubetrain_operator.plan.cleanup import all_retired_have_ended
from kubetrain_operator.plan.observe import latest_heartbeat
from kubetrain_operator.plan.scene import Scene

# A busy kubelet can write the file from the pod as it was before a change, and then not again for over a minute.
# So the pods are touched a few more times, until they train. New pods need it less: their start has the same effect.
_REMINDERS_AFTER_REPLACEMENT = (1, 3, 9, 27)
_REMINDERS_AFTER_START = (9, 27)

_News = tuple[Pod, str, bool]
"""A pod, what it is to know, and whether it may have missed that."""


def announcements(scene: Scene) -> Iterator[Announce]:
    gang, due = scene.gang, sum(time <= scene.now for time in reminder_times(scene))
    reminder = ".".join(str(each) for each in (gang.generation, gang.voters, due) if each) if due else None
    for pod, membership, may_lag in _of_a_flexible_gang(scene) if scene.has_roster else _of_a_whole_gang(scene):
        is_due = may_lag and reminder not in (None, pod.reminder)
        if pod.live and pod.membership and (pod.membership != membership or is_due):
            yield Announce(pod, membership, reminder)


def _of_a_whole_gang(scene: Scene) -> Iterator[_News]:
    gang, members = scene.gang, scene.members
    leader = members[0].ip if members[0] and _needs_leader(scene) else None
    # A new generation is news even with no leader yet: it breaks the others out of a collective with the lost pod.
    has_news = leader or gang.state is GangState.REPLACING or not _needs_leader(scene)
    if has_news and all_retired_have_ended(scene):
        membership = membership_text(scene.job, gang, leader)
        yield from ((pod, membership, True) for pod in members if pod)


def _of_a_flexible_gang(scene: Scene) -> Iterator[_News]:
    """Only a candidate needs the roster, so a pod that starts costs a few writes however many there are."""
    gang, roster, port = scene.gang, scene.roster, agent_port(scene.gang)
    leaders = [Candidate(replica=each, address=str(roster[each].ip), port=port) for each in gang.leaders]
    generations = [gang.generation_of(each) * (each in roster) for each in range(gang.replicas)]
    with_roster, without = (membership_text(scene.job, gang, None, leaders, each) for each in (generations, ()))
    yield from ((roster[each], with_roster, True) for each in gang.leaders)
    absent = set(beat.absent) if (beat := latest_heartbeat(scene)) else roster.keys()
    yield from ((pod, without, replica in absent) for replica, pod in roster.items() if replica not in gang.leaders)


def reminder_times(scene: Scene) -> list[float]:
    gang = scene.gang
    since = gang.whole_at or gang.started_at
    if gang.state is not GangState.RUNNING or not since or not _needs_leader(scene):
        return []
    delays = _REMINDERS_AFTER_REPLACEMENT if gang.whole_at else _REMINDERS_AFTER_START
    times = [parse_time(since) + delay for delay in delays]
    # Long afterwards, a job that does not train is in a restart in place, and has no news to hear.
    is_waiting = scene.status.state != TrainerState.RUNNING or (scene.has_roster and _has_not_heard(scene))
    return times if is_waiting and scene.now < times[-1] + delays[-1] else []


def _has_not_heard(scene: Scene) -> bool:
    beat = latest_heartbeat(scene)
    return beat is None or beat.generation != scene.gang.generation or not scene.roster.keys().isdisjoint(beat.absent)


def _needs_leader(scene: Scene) -> bool:
    return scene.job.spec.has_agent and scene.gang.replicas > 1
