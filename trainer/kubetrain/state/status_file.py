"""status.json: a run's status in the shape of a TrainingJob's."""

import contextlib
import datetime
import json
from dataclasses import replace

from kubetrain.api.codec import decode, encode
from kubetrain.api.enums import TrainerState
from kubetrain.api.errors import FieldError
from kubetrain.api.heartbeat import MAX_RESTARTS_LISTED, Fault, Heartbeat, Ledger
from kubetrain.api.status import Failure, Phase, Status, conditions_for
from kubetrain.state.storage import Storage

STATUS_FILE = "status.json"


def status_after(beat: Heartbeat, before: Status | None = None, *, may_restart: bool = False) -> Status:
    fault = beat.fault
    phase, reason, message = {
        TrainerState.INITIALIZING: (Phase.PENDING, None, None),
        TrainerState.RUNNING: (Phase.RUNNING, None, None),
        TrainerState.FINISHED: (Phase.SUCCEEDED, None, None),
        TrainerState.INTERRUPTED: (Phase.SUSPENDED, "Interrupted", "Stopped by a signal. Run it again to go on."),
    }[beat.state]
    ledger = beat.ledger or Ledger()
    faults = [replace(each, resumed=each.resumed or beat.resumed) for each in ledger.faults]
    if fault:
        phase = Phase.RESTARTING if may_restart and not fault.is_final else Phase.FAILED
        reason, message, faults = fault.reason, fault.message, [*faults, fault]
    now = utc_now()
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
        unprotected_iterations=beat.unprotected_iterations if phase is Phase.RUNNING else None,
        restarts=ledger.restarts,
        failures=[_as_failure(each) for each in faults[-MAX_RESTARTS_LISTED:]],
    )


def _as_failure(fault: Fault) -> Failure:
    return Failure(
        reason=fault.reason,
        rank=fault.rank,
        exit_code=fault.exit_code,
        message=fault.message,
        iteration=fault.iteration,
        resumed=fault.resumed,
    )


def utc_now() -> str:
    return datetime.datetime.now(datetime.timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")


def read_status(storage: Storage) -> Status | None:
    """None also for a file of that name which the user's own program has written."""
    data = storage.read_if_there(STATUS_FILE)
    with contextlib.suppress(ValueError, RecursionError, FieldError):
        if isinstance(value := json.loads(data or b""), dict) and value.keys() >= {"state", "phase"}:
            return decode(Status, value, lenient=True)
    return None


def status_bytes(status: Status) -> bytes:
    return json.dumps(encode(status), indent=2).encode() + b"\n"
