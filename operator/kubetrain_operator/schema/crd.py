"""The CustomResourceDefinition of TrainingJob."""

from collections.abc import Iterator

from kubetrain.api.fields import About
from kubetrain.api.names import GROUP, KIND, PLURAL, VERSION
from kubetrain.api.spec import Spec
from kubetrain.api.spec.lifecycle import LifecycleFields
from kubetrain.api.spec.pods import PodFields
from kubetrain.api.status import Status
from kubetrain_operator.schema.shapes import VALIDATIONS, Schema, fields_of, schema_of

_COLUMNS = (
    ("Phase", "string", ".status.phase"),
    ("State", "string", ".status.state"),
    ("Pods", "string", ".status.columns.pods"),
    ("Iteration", "string", ".status.columns.iteration"),
    ("Loss", "string", ".status.columns.loss"),
    ("ETA", "string", ".status.columns.eta"),
    ("Restarts", "integer", ".status.restarts"),
    ("Reason", "string", ".status.reason"),
    ("Age", "date", ".metadata.creationTimestamp"),
)
_NAME_RULE = {
    "rule": "self.metadata.name.size() <= 63",
    "message": "metadata.name goes into a label of each pod: shorten it to 63 characters or fewer",
}
_PODS_MAY_CHANGE = (
    "!oldSelf.?status.?startTime.hasValue() || oldSelf.spec.?suspend.orValue(false) "
    "|| self.spec.?suspend.orValue(false)"
)


def build_crd() -> Schema:
    version = {
        "name": VERSION,
        "served": True,
        "storage": True,
        "subresources": {
            "status": {},
            "scale": {"specReplicasPath": ".spec.replicas", "statusReplicasPath": ".status.replicas"},
        },
        "additionalPrinterColumns": [{"name": name, "type": kind, "jsonPath": path} for name, kind, path in _COLUMNS],
        "schema": {"openAPIV3Schema": _job_schema()},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        # Removing the CRD would delete every job.
        "metadata": {"name": f"{PLURAL}.{GROUP}", "annotations": {"helm.sh/resource-policy": "keep"}},
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": {"kind": KIND, "plural": PLURAL, "singular": KIND.lower(), "shortNames": ["tj"]},
            "versions": [version],
        },
    }


def _job_schema() -> Schema:
    spec = schema_of(Spec, About(), checked=True)
    spec["properties"]["replicas"]["default"] = Spec.replicas  # `kubectl scale` needs the field to be there.
    status = schema_of(Status, About(), checked=False)
    status["properties"]["conditions"].update({"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]})
    return {
        "description": "One training run of PyTorch, on one or more pods.",
        "type": "object",
        "required": ["spec"],
        "properties": {
            "apiVersion": {"type": "string"},
            "kind": {"type": "string"},
            "metadata": {"type": "object"},
            "spec": {"description": "What to train, and on which pods.", **spec},
            "status": {"description": "How it is going.", **status},
        },
        VALIDATIONS: [_NAME_RULE, *_change_rules()],
    }


def _change_rules() -> Iterator[Schema]:
    always = {"replicas", *(field.name for field in fields_of(LifecycleFields))}
    of_pods = {field.name for field in fields_of(PodFields)}
    for name in (field.name for field in fields_of(Spec) if field.name not in always):
        new, old = f"self.spec.{name}", f"oldSelf.spec.{name}"
        rule = f"has({new}) ? has({old}) && {new} == {old} : !has({old})"
        message = f"{name} cannot change: apply a new job on the same output, which goes on from this one's checkpoint"
        if name in of_pods:
            rule = f"({rule}) || {_PODS_MAY_CHANGE}"
            message = f"{name} cannot change once the job has started: set suspend to true first"
        yield {"rule": rule, "message": message, "fieldPath": f".spec.{name}", "reason": "FieldValueForbidden"}
