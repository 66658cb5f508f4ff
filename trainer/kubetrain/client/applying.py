"""Applies a job as `kubectl apply` does, and with its annotation, so that each can update what the other has made."""

import json
from collections.abc import Iterator

from kubetrain.api.profiles import as_map
from kubetrain.client.connection import JOBS, JSON_PATCH, Connection, Object
from kubetrain.client.jobs import JobState

_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"


def apply_job(connection: Connection, body: Object, old: JobState | None, *, dry_run: bool = False) -> JobState:
    body = body | {"metadata": body["metadata"] | {"namespace": connection.namespace}}
    annotations = {**(body["metadata"].get("annotations") or {})}
    annotations.pop(_LAST_APPLIED, None)  # The file may come from `kubectl get`.

    def with_annotations(more: dict[str, str]) -> Object:
        return body | {"metadata": body["metadata"] | {"annotations": annotations | more}}

    wanted = with_annotations({_LAST_APPLIED: json.dumps(with_annotations({}), separators=(",", ":"), sort_keys=True)})
    if old is None:
        return JobState.of(connection.create(JOBS, wanted, dry_run=dry_run))
    operations = list(_operations(patch_for(old, wanted), wanted, old.body))
    return JobState.of(connection.patch(JOBS, old.name, operations, JSON_PATCH, dry_run=dry_run))


def patch_for(old: JobState, wanted: Object) -> Object:
    return three_way_patch(as_map(json.loads(old.annotations.get(_LAST_APPLIED) or "{}")), wanted, old.body)


def three_way_patch(applied: Object, wanted: Object, current: Object) -> Object:
    """A merge patch that sets what is `wanted`, removes what was only `applied` before, and keeps what others set."""
    patch: Object = dict.fromkeys(applied.keys() & current.keys() - wanted.keys())
    for key, value in wanted.items():
        if isinstance(value, dict) and isinstance(current.get(key), dict):
            if inner := three_way_patch(as_map(applied.get(key)), value, current[key]):
                patch[key] = inner
        elif value != current.get(key) or isinstance(value, bool) != isinstance(current.get(key), bool):
            patch[key] = value
        elif key not in current and key not in applied:
            patch[key] = None
    return patch


def _operations(patch: Object, wanted: Object, current: Object, above: str = "") -> Iterator[Object]:
    """The same as a JSON patch. A merge patch could not set a param to null, as there null removes a key."""
    for key, value in patch.items():
        path = f"{above}/{str(key).replace('~', '~0').replace('/', '~1')}"
        if key not in wanted:
            yield {"op": "remove", "path": path}
        elif isinstance(value, dict) and isinstance(current.get(key), dict):
            yield from _operations(value, wanted[key], current[key], path)
        else:
            yield {"op": "add", "path": path, "value": value}
