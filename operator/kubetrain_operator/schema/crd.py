"""The CustomResourceDefinition of TrainingJob."""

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
    spec[VALIDATIONS].append(_never_change())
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
        VALIDATIONS: [_NAME_RULE, _pod_fields_change_while_idle()],
    }


def _never_change() -> Schema:
    changeable = {field.name for group in (PodFields, LifecycleFields) for field in fields_of(group)}
    names = [field.name for field in fields_of(Spec) if field.name not in changeable]
    advice = "cannot change: apply a new job on the same output, which goes on from the checkpoint of this one"
    return _unchanged(names, "self", "oldSelf", advice)


def _pod_fields_change_while_idle() -> Schema:
    names = [field.name for field in fields_of(PodFields) if field.name != "replicas"]
    advice = "cannot change once the job has started: set suspend to true first"
    return _unchanged(names, "self.spec", "oldSelf.spec", advice, _PODS_MAY_CHANGE)


def _unchanged(names: list[str], new: str, old: str, advice: str, *exceptions: str) -> Schema:
    """One rule with a quick way out. Rules run on each write of status too, and one per field doubles its cost."""
    same = {
        name: f"(has({new}.{name}) ? has({old}.{name}) && {new}.{name} == {old}.{name} : !has({old}.{name}))"
        for name in names
    }
    return {
        "rule": " || ".join((*exceptions, f"{new} == {old}", " && ".join(same.values()))),
        "messageExpression": "("
        + "".join(f"!{test} ? '{name}' : " for name, test in same.items())
        + f"'') + ' {advice}'",
        "reason": "FieldValueForbidden",
    }
