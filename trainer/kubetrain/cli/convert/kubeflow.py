"""What each of Kubeflow's two kinds of job becomes, and the parts that they share."""

import re
from collections.abc import Iterator
from typing import Any

from kubetrain.api.devices import device_requests
from kubetrain.api.names import TRAINER_CONTAINER
from kubetrain.cli.convert.fields import Fields

# What Kubeflow sets beside torchrun's variables, for scripts that start one process in each pod.
_POD_VARIABLES = {
    "MASTER_ADDR": "$(PET_MASTER_ADDR)",
    "MASTER_PORT": "$(PET_MASTER_PORT)",
    "RANK": "$(PET_NODE_RANK)",
    "WORLD_SIZE": "$(PET_NNODES)",
}
# For an elastic job. With none, a command that asks for the backend c10d would have each pod wait on its own localhost.
_RENDEZVOUS_VARIABLES = {"PET_RDZV_ENDPOINT": "$(PET_MASTER_ADDR):$(PET_MASTER_PORT)"}
_NODE = "node"
_RUNS_ON_MPI = re.compile("mpi|deepspeed|mlx", re.IGNORECASE)
_LAUNCHES_MPI = re.compile(r"(^|[\s/])(mpirun|mpiexec|horovodrun)(\s|$)")


def convert_pytorch_job(job: Fields) -> dict[str, Any]:
    """Kubeflow's first API: kubeflow.org/v1."""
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
    elastic = job.rest.get("elasticPolicy")
    if isinstance(elastic, dict) and "nProcPerNode" in elastic:  # Its older place.
        job.rest.setdefault("nprocPerNode", elastic.pop("nProcPerNode"))
    fit_devices(spec, job, "nprocPerNode")
    if elastic is not None:
        _add_variables(spec, _RENDEZVOUS_VARIABLES)
    if "Master" in roles:
        _add_variables(spec, _POD_VARIABLES)
        all_roles.note("Master", "RANK and WORLD_SIZE count pods. torchrun sets its own for each process.")
    elastic_policy = job.part("elasticPolicy")
    return spec | _elasticity(elastic_policy, spec) | _life_cycle(job, elastic_policy, restarts)


def _elasticity(policy: Fields, spec: dict[str, Any]) -> dict[str, Any]:
    replicas = spec["replicas"]
    least, most = (policy.take(key, int, replicas) for key in ("minReplicas", "maxReplicas"))
    if most != replicas:
        policy.note("maxReplicas", f"the job has {replicas} pods at most, which `kubectl scale` changes.")
    if policy.rest.get("rdzvBackend") == "c10d" and least < replicas:
        policy.drop("rdzvBackend")
    return {"minReplicas": least} if 0 < least < replicas else {}


def _add_variables(spec: dict[str, Any], variables: dict[str, str]) -> None:
    own = [each.get("name") for each in spec.get("env", []) if isinstance(each, dict)]
    added = [{"name": name, "value": value} for name, value in variables.items() if name not in own]
    spec["env"] = [*added, *spec.get("env", [])]


def _life_cycle(job: Fields, elastic: Fields, restart_policies: set[str]) -> dict[str, Any]:
    policy = job.part("runPolicy")
    limit = policy.take(
        "backoffLimit", int, elastic.take("maxRestarts", int, 0 if "Never" in restart_policies else None)
    )
    kept = policy.take_all(suspend=bool, activeDeadlineSeconds=int, ttlSecondsAfterFinished=int)
    return {"failurePolicy": {"maxRestarts": limit}, **kept}


def convert_train_job(job: Fields) -> dict[str, Any]:
    """Kubeflow's second API: trainer.kubeflow.org. Its runtime lives in the cluster, so only the name is known."""
    reference, trainer = job.part("runtimeRef"), job.part("trainer")
    reference.drop("apiGroup", "kind")
    runtime = reference.take("name", str, "")
    if _RUNS_ON_MPI.search(runtime):
        raise reference.refusal(
            "name", f"{runtime} is taken for an MPI runtime, which needs a launcher pod and ssh. Use a torch one."
        )
    reference.note("name", f"whatever the runtime {runtime} adds, such as volumes or an image, is not carried over.")
    spec: dict[str, Any] = {"command": command_of(trainer), "replicas": trainer.take("numNodes", int)}
    spec["podTemplate"] = {"metadata": job.take_all(labels=dict, annotations=dict)}
    for template in _patches_of_the_node(job):
        spec = _merged(spec, pod_fields(template, _NODE)[0])
    spec = _merged(
        spec, trainer.take_all(image=str, env=list) | {"resources": trainer.take("resourcesPerNode", dict, {})}
    )
    if "image" not in spec:
        trainer.note("image", "there is none, so the chart's trainer image will run. Set spec.image to the runtime's.")
    fit_devices(spec, trainer, "numProcPerNode")
    _add_variables(spec, {"JOB_COMPLETION_INDEX": "$(PET_NODE_RANK)"})  # Its pods are those of an indexed Job.
    return {**spec, **job.take_all(suspend=bool, activeDeadlineSeconds=int)}


def _patches_of_the_node(job: Fields) -> Iterator[Fields]:
    for override in job.parts("podTemplateOverrides"):
        if {"name": _NODE} in override.take("targetJobs", list, []):
            yield override
    for patch in job.parts("runtimePatches"):
        patch.drop("manager")
        for replicated in patch.part("trainingRuntimeSpec").part("template").part("spec").parts("replicatedJobs"):
            if replicated.take("name", str) == _NODE:
                yield replicated.part("template").part("spec").part("template")


def _merged(base: Any, patch: Any) -> Any:
    """Maps merge, items with one name are one item, and other items add up."""
    if isinstance(base, dict) and isinstance(patch, dict):
        return base | {key: _merged(base.get(key), value) for key, value in patch.items()}
    if isinstance(base, list) and isinstance(patch, list):
        items: dict[str, Any] = {}
        for item in (*base, *patch):
            key = repr(item.get("mountPath") or item.get("name") or item if isinstance(item, dict) else item)
            items[key] = _merged(items.get(key), item) if isinstance(item, dict) and "valueFrom" not in item else item
        return list(items.values())
    return patch


def command_of(container: Fields) -> list[str]:
    command, arguments = container.take("command", list[str]), container.take("args", list[str], [])
    if not command:
        raise container.refusal(
            "command", "there is none, and the image's entrypoint cannot be known here. Write it out."
        )
    if any(_LAUNCHES_MPI.search(word) for word in (*command, *arguments)):
        raise container.refusal("command", "it starts MPI, which needs a launcher pod and ssh. Start it with torchrun.")
    return [*command, *arguments]


def _devices_from(holder: Fields, key: str) -> int | None:
    """None means one for each GPU, which is also what `auto` and `gpu` mean on a GPU."""
    if (given := holder.rest.get(key)) in ("auto", "gpu", "cpu"):
        holder.drop(key)
        if given != "gpu":
            holder.note(key, f"{given} becomes one process for each GPU, or one in all. For more, set spec.devices.")
    devices: int | None = holder.take(key, int)
    return devices


def pod_fields(template: Fields, main_name: str) -> tuple[dict[str, Any], Fields | None]:
    """The spec's fields for a pod template, and its main container, whose command is the caller's to take."""
    pod = template.part("spec")
    containers = pod.parts("containers")
    main = next((each for each in containers if each.rest.get("name") == main_name), next(iter(containers), None))
    for key in ("restartPolicy", "hostname", "subdomain"):
        if pod.rest.pop(key, None):
            pod.note(key, "not carried over: kubetrain sets this itself.")
    spec = pod.take_all(
        imagePullSecrets=list,
        volumes=list,
        nodeSelector=dict,
        tolerations=list,
        serviceAccountName=str,
        terminationGracePeriodSeconds=int,
    )
    if spec.get("serviceAccountName") and "automountServiceAccountToken" not in pod.rest:
        pod.note(
            "serviceAccountName", "its API token is not mounted, unless podTemplate sets automountServiceAccountToken."
        )
    others = [each.take_the_rest() for each in containers if each is not main]
    if main:
        main.drop("name")
        spec = main.take_all(image=str, resources=dict, env=list, envFrom=list, volumeMounts=list) | spec
        extras = {key: main.rest.pop(key) for key in list(main.rest) if key not in ("command", "args")}
        others = [{"name": TRAINER_CONTAINER, **extras}] * bool(extras) + others
    metadata = template.part("metadata").take_all(labels=dict, annotations=dict)
    spec["podTemplate"] = {"metadata": metadata, "spec": pod.take_the_rest() | {"containers": others}}
    return spec, main


def fit_devices(spec: dict[str, Any], holder: Fields, key: str) -> None:
    devices = _devices_from(holder, key)
    asked = {request.devices for request in device_requests(spec.get("resources") or {})}
    if devices and asked - {devices}:
        # `devices` would also change the GPUs that are asked for.
        spec["env"] = [{"name": "PET_NPROC_PER_NODE", "value": str(devices)}, *spec.get("env", [])]
    else:
        spec["devices"] = devices
