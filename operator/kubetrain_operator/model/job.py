"""A TrainingJob, as the planner sees it."""

import hashlib
import json
from dataclasses import dataclass, fields
from typing import Any

from kubetrain.api.codec import decode
from kubetrain.api.errors import FieldError
from kubetrain.api.fields import camel_case
from kubetrain.api.names import TRAINER_CONTAINER
from kubetrain.api.spec import Spec
from kubetrain.api.spec.lifecycle import LifecycleFields
from kubetrain.api.spec.pods import PodFields
from kubetrain.api.status import GangState, Phase, Status

MAX_SPEC_BYTES = 128 * 1024  # It travels in a pod's annotations, which hold 256 KiB in all.
MAX_SPEC_DEPTH = 32
_POD_KEYS = [camel_case(field.name) for field in fields(PodFields)]


@dataclass(frozen=True, kw_only=True)
class TrainingJob:
    namespace: str
    name: str
    uid: str
    version: int  # metadata.resourceVersion
    generation: int  # metadata.generation, which counts changes of the spec. Not the generation of the pods.
    labels: dict[str, str]
    deleting: bool
    spec: Spec
    fingerprint: str  # Changes when the pods would.
    problem: str | None  # Why the spec cannot be used. If set, `spec` holds only the life-cycle fields.
    status: Status

    @property
    def ended(self) -> bool:
        return self.status.phase in (Phase.SUCCEEDED, Phase.FAILED)

    @property
    def starting(self) -> bool:
        gang = self.status.gang
        return gang is not None and gang.state in (GangState.CREATING, GangState.STARTING, GangState.REPLACING)

    @property
    def template_image(self) -> str | None:
        """The trainer's image, if `podTemplate` names one. Nothing has checked the template's shape yet."""
        pod = self.spec.pod_template.get("spec")
        containers = pod.get("containers") if isinstance(pod, dict) else None
        for each in containers if isinstance(containers, list) else ():
            if isinstance(each, dict) and each.get("name") == TRAINER_CONTAINER and isinstance(each.get("image"), str):
                return str(each["image"])
        return None

    @staticmethod
    def parse(body: dict[str, Any], earlier: "TrainingJob | None" = None) -> "TrainingJob":
        """`earlier` is an older version of the same job, whose spec need not be read again unless it has changed."""
        metadata, written = body["metadata"], body.get("spec", {})
        unchanged = earlier and earlier.generation == metadata["generation"]
        spec, problem = (earlier.spec, earlier.problem) if earlier and unchanged else _read_spec(written)
        # Hashed as written, so that a new default or field in a later operator does not restart running jobs.
        pod_fields = json.dumps({key: written[key] for key in _POD_KEYS if key in written}, sort_keys=True)
        return TrainingJob(
            namespace=metadata["namespace"],
            name=metadata["name"],
            uid=metadata["uid"],
            version=int(metadata["resourceVersion"]),
            generation=metadata["generation"],
            labels=metadata.get("labels", {}),
            deleting="deletionTimestamp" in metadata,
            spec=spec,
            fingerprint=hashlib.sha256(pod_fields.encode()).hexdigest()[:12],
            problem=problem,
            status=decode(Status, body.get("status", {}), ("status",), lenient=True),
        )


def _read_spec(written: dict[str, Any]) -> tuple[Spec, str | None]:
    try:
        if _depth(written) > MAX_SPEC_DEPTH:
            raise FieldError(("spec",), f"it is nested more than {MAX_SPEC_DEPTH} levels deep.")
        if (size := len(json.dumps(written))) > MAX_SPEC_BYTES:
            advice = "Move data and code to a ConfigMap or a volume."
            raise FieldError(("spec",), f"it has {size} bytes, and at most {MAX_SPEC_BYTES} fit in a pod. {advice}")
        return decode(Spec, written, ("spec",), lenient=True), None
    except FieldError as error:
        return Spec(**vars(decode(LifecycleFields, written, ("spec",), lenient=True))), str(error)


def _depth(value: object) -> int:
    depth, level = 0, [value]
    while nested := [item for item in level if isinstance(item, dict | list)]:
        level = [child for item in nested for child in (item.values() if isinstance(item, dict) else item)]
        depth += 1
    return depth
