"""Where a submitted job's output goes, and whether its pods can all mount that."""

import re
from dataclasses import dataclass, field

from kubetrain.api.errors import FieldError, did_you_mean
from kubetrain.api.location import claim_of
from kubetrain.api.merge import merge
from kubetrain.api.names import GROUP
from kubetrain.api.spec import Spec
from kubetrain.client.connection import CLAIMS, EVENTS, STORAGE_CLASSES, Connection, Object

USUAL_CLAIM = "runs"
WAYS_TO_SHARE = (
    f'Create a ReadWriteMany claim "{USUAL_CLAIM}" of a class that is a file system, such as Filestore, EFS, Azure '
    "Files or NFS. Or write s3://BUCKET/PREFIX as the output. Or leave it out, if the cluster's profile has one."
)
_SIZE = "10Gi"
_FILE_SYSTEMS = re.compile(r"nfs|\befs\b|filestore|file\.csi\.azure|azure-file|cephfs|lustre|\bfsx\b|juicefs|weka")
_CLAIM_LABEL = f"{GROUP}/claim"
NODE_LABEL = "kubernetes.io/hostname"
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


@dataclass(frozen=True)
class Placement:
    output: str | None
    new_claims: list[Object] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    unshared_claim: str | None = None


def place_output(connection: Connection, spec: Spec, in_the_file: list[Object]) -> Placement:
    """`runs/x` becomes `pvc://runs/x` where it can, which mirrors `kubetrain run`. A `pvc://` is never given up."""
    is_movable = (spec.output or "").removeprefix("./").startswith(f"{USUAL_CLAIM}/") and ".." not in str(spec.output)
    output = f"pvc://{str(spec.output).removeprefix('./')}" if is_movable else spec.output
    if not any(claim_of(each or "") for each in (output, spec.init_from)):
        return Placement(output)
    if (listed := connection.find_if_allowed(CLAIMS)) is None:
        return Placement(output)  # One may use a claim without the right to list it. If it is missing, status says so.
    found = [each for each in listed if "deletionTimestamp" not in each["metadata"]]
    found += [each for each in in_the_file if each.get("kind") == "PersistentVolumeClaim"]
    claims = {each["metadata"]["name"]: each for each in found}
    if (source := claim_of(spec.init_from or "")) and source not in claims:
        raise _missing("initFrom", source, claims)
    if (name := claim_of(output or "")) is None:
        return Placement(output)
    if name in claims:
        return _on_claim(connection, output, claims[name], spec)
    if name == USUAL_CLAIM and (storage_class := _default_class(connection)):
        return _on_new_claim(connection, output, storage_class, spec)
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


def _on_claim(connection: Connection, output: str | None, claim: Object, spec: Spec) -> Placement:
    name = claim["metadata"]["name"]
    if why := why_unbound(connection, claim):
        problem = f'the claim "{name}" has no volume: {why.rstrip(".")}. If that lasts, delete it. {WAYS_TO_SHARE}'
        raise FieldError(("spec", "output"), problem)
    if is_shared(claim):
        return Placement(output)
    if spec.pod_count > 1:
        note = f'Warning: the claim "{name}" is not ReadWriteMany, so the pods must share a node.'
        return Placement(output, notes=[note])
    storage_class = claim.get("spec", {}).get("storageClassName")
    is_a_disk = name == USUAL_CLAIM and storage_class and not _shares_files(connection, storage_class)
    return Placement(output, unshared_claim=name if is_a_disk else None)


def _on_new_claim(connection: Connection, output: str | None, storage_class: str, spec: Spec) -> Placement:
    shares = _shares_files(connection, storage_class)
    if spec.pod_count > 1 and not shares:
        problem = f'there is no claim "{USUAL_CLAIM}", and the default class, {storage_class}, is not known to serve'
        raise FieldError(("spec", "output"), f"{problem} several nodes at once. {WAYS_TO_SHARE}")
    mode = "ReadWriteMany" if shares else "ReadWriteOnce"
    note = f'Creating the claim "{USUAL_CLAIM}" ({_SIZE}, {mode}, class {storage_class}).'
    note += " It stays when the job is deleted." + " Jobs that use it must share a node." * (not shares)
    return Placement(output, [_claim(USUAL_CLAIM, mode)], [note], None if shares else USUAL_CLAIM)


def _default_class(connection: Connection) -> str | None:
    """The role `edit` cannot list classes, but a dry run shows which one the server would fill in."""
    tried = connection.create(CLAIMS, _claim(USUAL_CLAIM, "ReadWriteOnce"), dry_run=True)
    return str(tried["spec"].get("storageClassName") or "") or None


def _claim(name: str, mode: str) -> Object:
    spec = {"accessModes": [mode], "resources": {"requests": {"storage": _SIZE}}}
    return {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": spec}


def _shares_files(connection: Connection, storage_class: str) -> bool:
    """Only if it is known to. Nothing in a class says so, and a claim that it cannot serve waits for ever."""
    found = connection.find_if_allowed(STORAGE_CLASSES, fieldSelector=f"metadata.name={storage_class}")
    return any(_FILE_SYSTEMS.search(each["provisioner"]) for each in found or ())


def is_shared(claim: Object) -> bool:
    return "ReadWriteMany" in claim.get("spec", {}).get("accessModes", ())


def why_unbound(connection: Connection, claim: Object) -> str | None:
    """The provisioner's words, if it has refused the claim. Many bind only once a pod needs them."""
    if claim.get("status", {}).get("phase") != "Pending":
        return None
    selector = f"involvedObject.uid={claim['metadata']['uid']},reason=ProvisioningFailed"
    events = connection.find_if_allowed(EVENTS, fieldSelector=selector)
    return str(events[-1].get("message", "")) if events else None


def keep_to_one_node(job: Object, claim: str) -> Object:
    """A disk attaches to one node at a time, so a pod on any other would wait for it until its timeout."""
    label = {_CLAIM_LABEL: claim[:63].rstrip("-.")}
    affinity = job["spec"].get("podTemplate", {}).get("spec", {}).get("affinity", {}).get("podAffinity", {})
    terms = [*affinity.get(_REQUIRED, ()), {"labelSelector": {"matchLabels": label}, "topologyKey": NODE_LABEL}]
    template = {"metadata": {"labels": label}, "spec": {"affinity": {"podAffinity": {_REQUIRED: terms}}}}
    return merge(job, {"spec": {"podTemplate": template}}, ())


def is_kept_to_a_node(job: Object) -> bool:
    return _CLAIM_LABEL in job["spec"].get("podTemplate", {}).get("metadata", {}).get("labels", {})
