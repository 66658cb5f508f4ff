"""Tries out the admin's profiles at the operator's start, so that a mistake fails the rollout and no job."""

import json
from dataclasses import fields
from typing import Any

from kubetrain.api.codec import decode
from kubetrain.api.errors import FieldError, did_you_mean
from kubetrain.api.fields import camel_case
from kubetrain.api.spec import Spec
from kubetrain.api.spec.lifecycle import LifecycleFields
from kubetrain.api.spec.pods import PodFields
from kubetrain_operator.builders.pod import sample_pod
from kubetrain_operator.model.profiles import Profiles, fields_of

_MAX_BYTES = 16 * 1024  # A profile is copied into the status of each job.
_KEYS = {camel_case(field.name) for group in (PodFields, LifecycleFields) for field in fields(group)}
_KEYS = (_KEYS | {"image", "imagePullSecrets", "output"}) - {"replicas", "minReplicas", "spares", "suspend"}
_OF_RESOURCES = ("requests", "limits", "claims")


def check_profiles(profiles: Profiles) -> None:
    for name, layers in profiles.items():
        try:
            for key in {key for layer in layers for key in layer} - _KEYS:
                raise FieldError(("spec", key), f"a profile cannot set this.{did_you_mean(key, _KEYS)}")
            _check(fields_of(profiles, name))
        except FieldError as error:
            raise FieldError(("profiles", name, *error.path[1:]), error.problem) from None


def _check(given: dict[str, Any]) -> None:
    if (size := len(json.dumps(given))) > _MAX_BYTES:
        raise FieldError(("spec",), f"it has {size} bytes, and may have {_MAX_BYTES}.")
    spec = decode(Spec, written := {**given, "command": ["true"]}, ("spec",))
    for key in spec.resources.keys() - _OF_RESOURCES:
        raise FieldError(("spec", "resources", key), f"there is no such field.{did_you_mean(key, _OF_RESOURCES)}")
    metadata = {"name": "job", "namespace": "default", "uid": "", "resourceVersion": "1", "generation": 1}
    pod = sample_pod({"metadata": metadata, "spec": written})
    variables = {each["name"]: each.get("value", "") for each in spec.env}
    for entries in (variables, pod["metadata"]["labels"], pod["metadata"]["annotations"]):
        for key, value in entries.items():
            if not isinstance(value, str):
                raise FieldError(("spec",), f"the value of {key} must be text. Put it in quotes.")
