"""The admin's profiles: what they give one job."""

import json
from collections.abc import Collection
from functools import reduce
from typing import Any

from kubetrain.api.errors import FieldError, did_you_mean
from kubetrain.api.merge import merge
from kubetrain.api.names import READER_LABEL, TRAINER_CONTAINER
from kubetrain.api.profiles import layered
from kubetrain.api.status import Profile
from kubetrain_operator.model.job import TrainingJob

Layer = dict[str, Any]
Profiles = dict[str, list[Layer]]  # By name: the platform's layer, then the admin's.

DEFAULT = "default"
_FOR_TRAINING = ("accelerator", "devices", "resources", "nodeSelector", "output")
_OF_THE_TRAINER = ("image", "resources", "env", "envFrom", "volumeMounts")
_OF_THE_POD = (
    *("imagePullSecrets", "volumes", "nodeSelector", "tolerations"),
    *("serviceAccountName", "terminationGracePeriodSeconds"),
)


def profile_for(job: TrainingJob, profiles: Profiles) -> Profile | None:
    name = job.spec.profile or DEFAULT
    if name != DEFAULT and name not in profiles:
        hint = did_you_mean(name, profiles) or f" It has: {', '.join(sorted(profiles)) or 'none'}."
        raise FieldError(("spec", "profile"), f'this cluster has no profile "{name}".{hint}')
    given, output = fields_of(profiles, name), None
    if READER_LABEL in job.labels:
        given = _without(given, _FOR_TRAINING)
        ((given.get("podTemplate") or {}).get("spec") or {}).pop("resourceClaims", None)
    if (root := given.pop("output", None)) and not job.names_its_output:
        output = given["output"] = f"{root.rstrip('/')}/{job.namespace}/{job.name}"
    return Profile(name=name, output=output, fields=json.dumps(given, sort_keys=True)) if name in profiles else None


def fields_of(profiles: Profiles, name: str) -> Layer:
    layers = [layer for each in dict.fromkeys((DEFAULT, name)) for layer in profiles.get(each, ())]
    return reduce(layered, map(_lifted, layers), {})


def _lifted(layer: Layer) -> Layer:
    """Moves to the top what a spec can also say there. In `podTemplate` it would be merged last, and beat the job's."""
    layer = merge({"podTemplate": {}}, layer, ("spec",), keeps_nulls=True)  # It checks the shapes.
    layer = {key: value for key, value in layer.items() if value != {}}
    if not (pod := (layer.get("podTemplate") or {}).get("spec")):
        return layer
    lifted, containers = {key: pod[key] for key in _OF_THE_POD if key in pod}, []
    for container in pod.get("containers") or ():
        is_trainer = container["name"] == TRAINER_CONTAINER
        lifted |= {key: container[key] for key in _OF_THE_TRAINER if is_trainer and key in container}
        containers.append(_without(container, _OF_THE_TRAINER if is_trainer else ()))
    rest = _without(pod, _OF_THE_POD) | ({"containers": containers} if containers else {})
    return layered({**layer, "podTemplate": {**layer["podTemplate"], "spec": rest}}, lifted)


def _without(entries: dict[str, Any], keys: Collection[str]) -> dict[str, Any]:
    return {key: value for key, value in entries.items() if key not in keys}
