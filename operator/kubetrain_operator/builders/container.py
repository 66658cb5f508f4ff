"""The container that trains."""

import math
import re
from typing import Any

from kubetrain.api.assignment import OUTPUT_VARIABLE, rewrite_word, torchrun_variables
from kubetrain.api.fields import MAX_INT32
from kubetrain.api.folders import CLAIMS_FOLDER, HOME_FOLDER
from kubetrain.api.location import CLAIMS_VARIABLE, resolve
from kubetrain.api.merge import merge
from kubetrain.api.names import TRAINER_CONTAINER
from kubetrain.api.spec import Spec
from kubetrain.api.spec.lifecycle import seconds_in
from kubetrain_operator.builders.accelerators import device_variables, resources_of
from kubetrain_operator.builders.names import host_name, service_name
from kubetrain_operator.model.job import TrainingJob

_SHORTEST_SILENCE = 10  # A busy node can keep a healthy agent from answering for a few seconds.
_PROBES = 5
# A frozen process does not act on SIGTERM. The kubelet goes by this only if another container keeps the pod alive.
_FROZEN_GRACE_SECONDS = 1
_STARTUP_PERIOD = 2


def build_trainer(job: TrainingJob, replica: int, image: str, port: int) -> dict[str, Any]:
    spec = job.spec
    variables = {
        "HOME": HOME_FOLDER,
        "USER": "kubetrain",  # torch asks for the user's name, and most images have none for our user id.
        "PYTHONUNBUFFERED": "1",
        CLAIMS_VARIABLE: CLAIMS_FOLDER,
        **device_variables(job, replica),
        **({OUTPUT_VARIABLE: resolve(spec.output, CLAIMS_FOLDER)} if spec.output else {}),
    }
    if spec.command:
        variables |= torchrun_variables(spec, replica, f"{host_name(job, 0)}.{service_name(job)}")
        # Or torchrun would kill a worker that is still saving after 30 s.
        variables["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] = str(spec.termination_grace_period_seconds)
    container: dict[str, Any] = {
        "name": TRAINER_CONTAINER,
        "image": image,
        "env": [{"name": name, "value": _escaped(value)} for name, value in variables.items()],
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "ports": [{"name": "metrics", "containerPort": port}],
    }
    written = {"env": spec.env, "envFrom": spec.env_from, "volumeMounts": spec.volume_mounts}
    return merge(container, {**written, "resources": resources_of(job)}, ("spec",))


def add_command(spec: Spec, trainer: dict[str, Any], boot: list[str], port: int) -> None:
    """Set the command on a merged container, whose variables and limits are known by now."""
    if sum(each.get("name") == "metrics" for each in trainer.get("ports", [])) > 1:  # The user's own keeps the name.
        trainer["ports"] = [each for each in trainer["ports"] if each["containerPort"] != port]
    if spec.has_agent:
        trainer.setdefault("command", [*boot, "agent"])
        return
    variables = trainer.get("env", [])
    names = [str(variable["name"]) for variable in variables]
    cores = _cores(trainer.get("resources", {}).get("limits", {}).get("cpu"))
    if cores and "OMP_NUM_THREADS" not in names:
        # Left alone, torch starts a thread for each core of the node. (Else the agent sees to this.)
        threads = max(1, int(cores / spec.device_count))
        trainer["env"] = [{"name": "OMP_NUM_THREADS", "value": str(threads)}, *variables]
    if trainer.get("envFrom"):  # Only the kubelet knows these names. It leaves any that it does not know as written.
        names += [name for word in spec.command for name in re.findall(r"\$\(([-.\w]+)\)", word)]
    words = [rewrite_word(word, names, "$({})".format, _escaped) for word in spec.command]
    trainer.setdefault("command", [*boot, "command", *words])


def _escaped(text: str) -> str:
    """The kubelet would expand `$(NAME)`, and turn `$$` into `$`."""
    return text.replace("$", "$$")


def _cores(quantity: object) -> float | None:
    match = re.fullmatch(r"([0-9]{0,6}\.?[0-9]{1,9})(m?)", str(quantity))
    return float(match[1]) / (1000 if match[2] else 1) if match else None


def add_probes(spec: Spec, trainer: dict[str, Any], port: int) -> None:
    """Has the kubelet end a pod whose agent is frozen. Probes that the pod template sets are left as they are."""
    if not spec.has_agent or "livenessProbe" in trainer:
        return
    policy = spec.failure_policy
    period = math.ceil(max(_SHORTEST_SILENCE, seconds_in(policy.stall_timeout)) / _PROBES)
    trainer["livenessProbe"] = {
        "httpGet": {"path": "/heartbeat", "port": port},
        "periodSeconds": period,
        "timeoutSeconds": period,
        "failureThreshold": _PROBES,
        "terminationGracePeriodSeconds": _FROZEN_GRACE_SECONDS,
    }
    # It holds the other probe back until the port is open, which the kernel confirms for a frozen agent too.
    startup = {
        "tcpSocket": {"port": port},
        "initialDelaySeconds": _STARTUP_PERIOD,
        "periodSeconds": _STARTUP_PERIOD,
        "failureThreshold": min(max(60, seconds_in(policy.startup_timeout)) // _STARTUP_PERIOD, MAX_INT32),
        "terminationGracePeriodSeconds": _FROZEN_GRACE_SECONDS,
    }
    trainer.setdefault("startupProbe", startup)
