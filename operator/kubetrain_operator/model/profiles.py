"""The admin's profiles: checks them, and works out what they give one job."""

import json
from collections.abc import Collection
from dataclasses import fields
from functools import reduce
from typing import Any

from kubetrain.api.codec import decode
from kubetrain.api.errors import FieldError, did_you_mean
from kubetrain.api.fields import camel_case
from kubetrain.api.merge import merge
from kubetrain.api.names import TRAINER_CONTAINER
from kubetrain.api.profiles import layered
from kubetrain.api.spec import Spec
from kubetrain.api.spec.lifecycle import LifecycleFields
from kubetrain.api.spec.pods import PodFields
from kubetrain.api.status import Profile
from kubetrain_operator.model.job import TrainingJob

Layer = dict[str, Any]
Profiles = dict[str, list[Layer]]  # By name: the platform's layer, then the admin's.

DEFAULT = "default"
_MAX_BYTES = 16 * 1024  # A profile is copied into the status of each job.
_KEYS = {camel_case(field.name) for group in (PodFields, LifecycleFields) for field in fields(group)}
_KEYS = (_KEYS | {"image", "imagePullSecrets", "output"}) - {"replicas", "suspend"}
_OF_THE_TRAINER = ("image", "resources", "env", "envFrom", "volumeMounts")
_OF_THE_POD = (
    *("imagePullSecrets", "volumes", "nodeSelector", "tolerations"),
    *("serviceAccountName", "terminationGracePeriodSeconds"),
)


def check_profiles(profiles: Profiles) -> None:
    """At the operator's start, so that a mistake fails the rollout and no job."""
    for name, layers in profiles.items():
        try:
            for key in {key for layer in layers for key in layer} - _KEYS:
                raise FieldError(("spec", key), f"a profile cannot set this.{did_you_mean(key, _KEYS)}")
            given = _fields_of(profiles, name)
            decode(Spec, {**given, "command": ["true"]}, ("spec",))
            if (size := len(json.dumps(given))) > _MAX_BYTES:
                raise FieldError(("spec",), f"it has {size} bytes, and may have {_MAX_BYTES}.")
        except FieldError as error:
            raise FieldError(("profiles", name, *error.path[1:]), error.problem) from None


def profile_for(job: TrainingJob, profiles: Profiles) -> Profile | None:
    name = job.spec.profile or DEFAULT
    if name != DEFAULT and name not in profiles:
        hint = did_you_mean(name, profiles) or f" It has: {', '.join(sorted(profiles)) or 'none'}."
        raise FieldError(("spec", "profile"), f'this cluster has no profile "{name}".{hint}')
    given, output = _fields_of(profiles, name), None
    if (root := given.pop("output", None)) and not job.names_its_output:
        output = given["output"] = f"{root.rstrip('/')}/{job.namespace}/{job.name}"
    if metadata := (given.get("podTemplate") or {}).get("metadata"):
        # The job's own labels are those of its pods too, and so win over these.
        labels = _without(metadata.get("labels") or {}, job.labels)
        given["podTemplate"] = {**given["podTemplate"], "metadata": {**metadata, "labels": labels}}
    return Profile(name=name, output=output, fields=json.dumps(given, sort_keys=True)) if name in profiles else None


def _fields_of(profiles: Profiles, name: str) -> Layer:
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
