"""Sees to it that a submitted job's output has a place that outlives its pods."""

from dataclasses import dataclass, field

from kubetrain.api.errors import FieldError, did_you_mean
from kubetrain.api.location import claim_of
from kubetrain.api.spec import Spec
from kubetrain.cli.cluster.kubectl import ClusterError, Kubectl, Object

USUAL_CLAIM = "runs"
_SIZE = "10Gi"


@dataclass(frozen=True)
class Placement:
    output: str | None
    new_claims: list[Object] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def place_output(kubectl: Kubectl, spec: Spec, in_the_file: list[Object]) -> Placement:
    """`runs/x` becomes `pvc://runs/x` where it can, which mirrors `kubetrain run`. A `pvc://` is never given up."""
    is_movable = (spec.output or "").removeprefix("./").startswith(f"{USUAL_CLAIM}/") and ".." not in str(spec.output)
    output = f"pvc://{str(spec.output).removeprefix('./')}" if is_movable else spec.output
    if not any(claim_of(each or "") for each in (output, spec.init_from)):
        return Placement(output)
    try:
        found = [each for each in kubectl.find("persistentvolumeclaims") if "deletionTimestamp" not in each["metadata"]]
    except ClusterError as error:
        if not error.will_not_pass:
            raise
        return Placement(output)  # One may use a claim without the right to list it. If it is missing, status says so.
    found += [each for each in in_the_file if each.get("kind") == "PersistentVolumeClaim"]
    claims = {each["metadata"]["name"]: each for each in found}
    if (source := claim_of(spec.init_from or "")) and source not in claims:
        raise _missing("initFrom", source, claims)
    if (name := claim_of(output or "")) is None:
        return Placement(output)
    if name in claims:
        return Placement(output, notes=_notes_on(claims[name], spec))
    if name == USUAL_CLAIM and (storage_class := _default_class(kubectl)):
        mode = "ReadWriteMany" if spec.replicas > 1 else "ReadWriteOnce"
        note = (
            f'Creating the claim "{name}" ({_SIZE}, {mode}, class {storage_class}). It stays when the job is deleted.'
        )
        return Placement(output, [_claim(name, mode)], [note])
    if not is_movable:
        raise _missing("output", name, claims)
    note = (
        f'Warning: there is no claim "{name}", and no default StorageClass to make one from. The job will run, but its '
        "output is lost with its pod. To keep it, create that claim, or write s3://BUCKET/PREFIX as the output."
    )
    return Placement(spec.output, notes=[note])


def _missing(key: str, name: str, claims: dict[str, Object]) -> FieldError:
    hint = did_you_mean(name, claims) or (f" It has: {', '.join(claims)}." if claims else "")
    return FieldError(("spec", key), f'this namespace has no claim "{name}". Create it, or name another.{hint}')


def _notes_on(claim: Object, spec: Spec) -> list[str]:
    if spec.replicas == 1 or "ReadWriteMany" in claim.get("spec", {}).get("accessModes", ()):
        return []
    return [f'Warning: the claim "{claim["metadata"]["name"]}" is not ReadWriteMany, so the pods must share a node.']


def _default_class(kubectl: Kubectl) -> str | None:
    """The role `edit` cannot list classes, but a dry run shows which one the server would fill in."""
    tried = kubectl.send("create", _claim(USUAL_CLAIM, "ReadWriteOnce"), "--dry-run=server")
    return str(tried["spec"].get("storageClassName") or "") or None


def _claim(name: str, mode: str) -> Object:
    spec = {"accessModes": [mode], "resources": {"requests": {"storage": _SIZE}}}
    return {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": spec}
