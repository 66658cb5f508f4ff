"""Kubeflow's first API: kubeflow.org/v1 PyTorchJob."""

from typing import Any

from kubetrain.cli.convert.fields import Fields
from kubetrain.cli.convert.pods import command_of, fit_devices, pod_fields

# What Kubeflow sets beside torchrun's variables, for scripts that start one process in each pod.
_POD_VARIABLES = {
    "MASTER_ADDR": "$(PET_MASTER_ADDR)",
    "MASTER_PORT": "$(PET_MASTER_PORT)",
    "RANK": "$(PET_NODE_RANK)",
    "WORLD_SIZE": "$(PET_NNODES)",
}


def convert_pytorch_job(job: Fields) -> dict[str, Any]:
    all_roles = job.part("pytorchReplicaSpecs")
    roles = {name: all_roles.part(name) for name in ("Master", "Worker") if name in all_roles.rest}
    counts = {name: role.take("replicas", int, 1) for name, role in roles.items()}
    active = [role for name, role in roles.items() if counts[name]]
    if not active:
        raise job.refusal("pytorchReplicaSpecs", "there is no Master and no Worker.")
    if active[-1].rest.get("template") != active[0].rest.get("template"):
        raise active[-1].refusal(
            "template", "it differs from the Master's, and a TrainingJob's pods are all alike. Make them the same."
        )
    restarts = {role.take("restartPolicy", str, "OnFailure") for role in roles.values()}
    template = active[0].part("template")
    for role in roles.values():
        role.drop("template")
    spec, main = pod_fields(template, "pytorch")
    if main is None:
        raise template.refusal("spec", "there is no container.")
    spec = {"command": command_of(main), "replicas": sum(counts.values()), **spec}
    fit_devices(spec, job, "nprocPerNode")
    if "Master" in roles:
        own = [each.get("name") for each in spec.get("env", []) if isinstance(each, dict)]
        variables = [{"name": name, "value": value} for name, value in _POD_VARIABLES.items() if name not in own]
        spec["env"] = [*variables, *spec.get("env", [])]
        all_roles.note("Master", "RANK and WORLD_SIZE count pods. torchrun sets its own for each process.")
    return spec | _life_cycle(job, restarts)


def _life_cycle(job: Fields, restart_policies: set[str]) -> dict[str, Any]:
    policy, elastic = job.part("runPolicy"), job.part("elasticPolicy")
    if elastic.rest:
        job.note("elasticPolicy", "the job has a fixed size, which `kubectl scale` changes.")
    limit = policy.take(
        "backoffLimit", int, elastic.take("maxRestarts", int, 0 if "Never" in restart_policies else None)
    )
    kept = policy.take_all(suspend=bool, activeDeadlineSeconds=int, ttlSecondsAfterFinished=int)
    return {"failurePolicy": {"maxRestarts": limit}, **kept}
