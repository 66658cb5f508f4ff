"""Copies into status the restarts that the agents have made by themselves, each exactly once."""

from dataclasses import replace

from kubetrain.api.faults import latest_ledger
from kubetrain.api.heartbeat import Fault, Ledger
from kubetrain.api.status import Failure, GangState, Tally
from kubetrain_operator.model import reasons
from kubetrain_operator.plan.blame import known_reason, with_hint
from kubetrain_operator.plan.cleanup import all_retired_have_ended
from kubetrain_operator.plan.gang import note_heard
from kubetrain_operator.plan.observe import is_interrupted, latest_heartbeat, trains_again
from kubetrain_operator.plan.outcomes import count_restarts, record, story_of
from kubetrain_operator.plan.scene import Scene


def note_ledger(scene: Scene) -> Scene:
    """The entries and the number of the last one go into one write."""
    if not scene.job.spec.has_agent:
        return scene
    ledger, heard = _members_ledger(scene), scene.gang.heard or Tally()
    listed = {ledger.restarts - age: fault for age, fault in enumerate(reversed(ledger.faults))}
    if (missed := ledger.restarts - heard.restarts) > 0:
        new = {number: _failure(scene, number, listed[number]) for number in sorted(listed) if number > heard.restarts}
        if missed > len(new):
            scene = count_restarts(scene, reasons.UNKNOWN, missed - len(new))
        for failure in new.values():
            scene = count_restarts(record(scene, failure), failure.reason)
        if counted := max(0, ledger.counted - heard.counted):
            scene = scene.with_status(counted_restarts=(scene.status.counted_restarts or 0) + counted)
        scene = note_heard(scene, Tally(restarts=ledger.restarts, counted=heard.counted + counted))
        if (last := new.get(ledger.restarts)) and is_interrupted(scene) and scene.gang.state is not GangState.CLOSED:
            scene = scene.with_status(reason=last.reason, message=story_of(last))
    return _note_resumption(scene, listed)


def _members_ledger(scene: Scene) -> Ledger:
    """Only members count: the copy of a pod that was given up may have gone its own way."""
    words = [pod.exit.last_word for pod in scene.members if pod and pod.exit]
    return latest_ledger(
        word.ledger for word in (latest_heartbeat(scene), *words) if word and word.job == scene.job.uid
    )


def _failure(scene: Scene, number: int, fault: Fault) -> Failure:
    replica = fault.replica
    if replica is None and fault.rank is not None:  # An agent of release 4be1517 names only the rank.
        replica = fault.rank // scene.job.spec.device_count
    pod = scene.members[replica] if replica is not None and replica < len(scene.members) else None
    if pod and str(replica) in scene.gang.replaced and fault.time < (pod.placed_at or scene.now):
        pod = None  # It happened in the pod before this one.
    failure = Failure(
        reason=known_reason(fault.reason),
        rank=fault.rank,
        pod=pod.name if pod else None,
        node=pod.node if pod else None,
        exit_code=fault.exit_code,
        message=fault.message,
        iteration=fault.iteration,
        in_place=number,
    )
    return replace(failure, message=with_hint(failure))


def _note_resumption(scene: Scene, listed: dict[int, Fault]) -> Scene:
    """The ledger knows best. Any other failure that is still open was ended by the training that goes on now."""
    may_be_the_old_round = scene.has_roster and not all_retired_have_ended(scene)
    beat = None if scene.gang.state is GangState.CLOSED or may_be_the_old_round else trains_again(scene)
    latest, failures = beat.resumed if beat else None, []
    for failure in reversed(scene.status.failures):
        fault = listed.get(failure.in_place) if failure.in_place else None
        resumed = (fault.resumed if fault else None) or failure.resumed
        failures.append(replace(failure, resumed=resumed or latest))
        if failure.resumed:
            latest = None
    return scene if (failures := failures[::-1]) == scene.status.failures else scene.with_status(failures=failures)
