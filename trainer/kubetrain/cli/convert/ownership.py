"""What other controllers have written into a Kubeflow job. It would be untrue of a new job."""

import re
from collections.abc import Iterator
from typing import Any

from kubetrain.api.names import KUEUE_QUEUE_LABEL

_OWNED = re.compile(
    r"(training|trainer)\.kubeflow\.org/.*|jobset\.sigs\.k8s\.io/.*|batch\.kubernetes\.io/.*"
    r"|kueue\.x-k8s\.io/(prebuilt-workload-name|workload|podset|job-uid|multikueue-origin|(cluster|local)-queue-name)"
    r"|scheduling\.k8s\.io/group-name|scheduling\.x-k8s\.io/pod-group|pod-group-name"
    r"|scheduling\.volcano\.sh/group-name|volcano\.sh/task-spec"
)
_OF_KUBEFLOWS_PODS = re.compile(r"(training\.kubeflow\.org|jobset\.sigs\.k8s\.io)/[-a-z]+")


def disown(metadata: dict[str, Any], spec: dict[str, Any]) -> Iterator[str]:
    """Removes it from a converted job, and says what it has removed, or cannot."""
    template = spec.get("podTemplate", {})
    for holder in (metadata, template.get("metadata", {})):
        for entries in (holder.get("labels", {}), holder.get("annotations", {})):
            for key in [key for key in entries if _OWNED.fullmatch(key)]:
                del entries[key]
                yield f"{key} is not carried over: another controller has set it, or it names an object of the old job."
    gates = template.get("spec", {}).get("schedulingGates", [])
    for gate in [each for each in gates if isinstance(each, dict) and str(each.get("name")).startswith("kueue.")]:
        gates.remove(gate)
        yield f"the scheduling gate {gate['name']} is not carried over: Kueue sets and removes its own."
    if KUEUE_QUEUE_LABEL in metadata.get("labels", {}) and spec.pop("suspend", None):
        yield "suspend is not carried over: Kueue holds back a TrainingJob's pods, and would never set it to false."
    labels = {*metadata.get("labels", {}), *template.get("metadata", {}).get("labels", {})}
    if KUEUE_QUEUE_LABEL in labels and spec.pop("minReplicas", None):
        yield "elasticPolicy.minReplicas: not carried over: Kueue admits all of a job's pods or none."
    for key in sorted({found[0] for found in _OF_KUBEFLOWS_PODS.finditer(str([template, spec.get("env")]))}):
        yield f"the pods will not have {key}, which the job refers to. They have kubetrain.dev/job and /replica."
