"""Says in status what a stop has lost, when the pods were killed before they had saved."""

from kubetrain.api.faults import KILLED_WHILE_STOPPING, lost_in_a_stop
from kubetrain.api.status import GangState
from kubetrain_operator.model.pod import Pod
from kubetrain_operator.plan.scene import Scene

_SIGKILL = 137


def note_lost_work(scene: Scene) -> Scene:
    status, members = scene.status, [pod for pod in scene.members if pod]
    if scene.job.ended or scene.gang.state is not GangState.CLOSED or not any(map(_outlasted_its_grace, members)):
        return scene
    if (leader := scene.members[scene.speaker]) and leader.running:  # Its last word may yet name a checkpoint.
        return scene
    if (warning := lost_in_a_stop(scene.job.spec, status.progress, status.checkpoint)) is None:
        return scene
    others = [each for each in status.warnings if not each.startswith(KILLED_WHILE_STOPPING)]
    return scene.with_status(warnings=[*others, warning])


def _outlasted_its_grace(pod: Pod) -> bool:
    ended = pod.exit
    if ended is None or pod.delete_requested_at is None or ended.time < pod.delete_requested_at:
        return False
    return ended.code == _SIGKILL and ended.last_word is None and ended.why.reason != "OOMKilled"
