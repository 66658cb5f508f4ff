"""status.json: a run's status in the shape of a TrainingJob's."""

import datetime
import json

from kubetrain.api.codec import encode
from kubetrain.api.enums import TrainerState
from kubetrain.api.heartbeat import Heartbeat
from kubetrain.api.status import Failure, Phase, Status, conditions_for

STATUS_FILE = "status.json"


def status_after(beat: Heartbeat, before: Status | None = None) -> Status:
    fault = beat.fault
    phase, reason, message = {
        TrainerState.INITIALIZING: (Phase.PENDING, None, None),
        TrainerState.RUNNING: (Phase.RUNNING, None, None),
        TrainerState.FINISHED: (Phase.SUCCEEDED, None, None),
        TrainerState.INTERRUPTED: (Phase.SUSPENDED, "Interrupted", "Stopped by a signal. Run it again to go on."),
    }[beat.state]
    failures = []
    if fault:
        phase, reason, message = Phase.FAILED, fault.reason, fault.message
        failures = [Failure(reason=reason, rank=fault.rank, exit_code=fault.exit_code, message=message)]
    now = datetime.datetime.now(datetime.timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")
    return Status(
        state=beat.state,
        phase=phase,
        reason=reason,
        message=message,
        warnings=beat.warnings,
        conditions=conditions_for(phase, reason, message, before.conditions if before else [], now),
        progress=beat.progress,
        metrics=beat.metrics,
        checkpoint=beat.checkpoint,
        failures=failures,
    )


def status_bytes(status: Status) -> bytes:
    return json.dumps(encode(status), indent=2).encode() + b"\n"
