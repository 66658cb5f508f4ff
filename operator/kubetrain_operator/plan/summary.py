"""The parts of status that follow from the rest."""

from dataclasses import replace

from kubetrain.api.faults import KILLED_WHILE_STOPPING
from kubetrain.api.status import Columns, GangState, Phase, Status, conditions_for
from kubetrain.api.times import format_time
from kubetrain_operator.model.text import clip, format_duration
from kubetrain_operator.plan.lifecycle import NO_DURABLE_OUTPUT
from kubetrain_operator.plan.observe import heartbeat_warnings, latest_heartbeat
from kubetrain_operator.plan.scene import Scene

_MAX_MESSAGE = 3000


def summarise(scene: Scene) -> Status:
    status = scene.status
    message = status.message and clip(status.message, _MAX_MESSAGE)
    running = sum(pod.running for pod in scene.members if pod)
    spec = scene.job.spec
    beat = latest_heartbeat(scene) if scene.has_roster and scene.gang.state is not GangState.CLOSED else None
    lineup = beat.lineup if beat else None
    running = min(running, (lineup and lineup.training) or spec.replicas) if scene.gang.flexible else running
    spares = sum(each in scene.roster for each in lineup.standing_by) if lineup and spec.spares else None
    reported = heartbeat_warnings(scene)
    ours = [warning for warning in status.warnings[:1] if warning.startswith(NO_DURABLE_OUTPUT)]
    ours += [warning for warning in status.warnings if warning.startswith(KILLED_WHILE_STOPPING)][:1]
    headline = message and clip(message.partition("\n")[0], 1000)
    now = format_time(scene.now, "seconds")
    return replace(
        status,
        message=message,
        warnings=status.warnings if reported is None else list(dict.fromkeys(ours + reported)),
        conditions=conditions_for(status.phase, status.reason, headline, status.conditions, now),
        operator_version=status.operator_version if status.observed_generation else scene.settings.version,
        observed_generation=scene.job.generation,
        replicas=running,
        spares=spares,
        columns=_columns(status, f"{running}/{spec.replicas}" + (f"+{spares}" if spares else "")),
    )


def _columns(status: Status, pods: str) -> Columns:
    progress, loss = status.progress, status.metrics.get("loss")
    eta = progress.eta_seconds if progress and status.phase is Phase.RUNNING else None
    total = f"/{progress.iterations}" if progress and progress.iterations else ""
    return Columns(
        pods=pods,
        iteration=f"{progress.iteration}{total}" if progress else None,
        loss=f"{float(loss):.3g}" if loss else None,
        eta=None if eta is None else format_duration(eta),
    )
