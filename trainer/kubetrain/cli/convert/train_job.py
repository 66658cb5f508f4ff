"""Kubeflow's second API: trainer.kubeflow.org TrainJob. Its runtime lives in the cluster, so only the name is known."""

import re
from collections.abc import Iterator
from typing import Any

from kubetrain.cli.convert.fields import Fields
from kubetrain.cli.convert.pods import command_of, fit_devices, pod_fields

_NODE = "node"
_RUNS_ON_MPI = re.compile("mpi|deepspeed|mlx", re.IGNORECASE)


def convert_train_job(job: Fields) -> dict[str, Any]:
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
