"""Merges a pod template into a pod, much as `kubectl patch` would."""

from typing import Any

from kubetrain.api.errors import FieldError, FieldPath

# The lists whose items have an identity. Any other list is replaced, except that tolerations add up.
_KEYS = {
    "containers": "name",
    "initContainers": "name",
    "env": "name",
    "volumes": "name",
    "imagePullSecrets": "name",
    "volumeMounts": "mountPath",
    "ports": "containerPort",
}
_ADDED_UP = ("tolerations", "envFrom")
_CONTAINERS = ("containers", "initContainers")
_MAPS = ("metadata", "labels", "annotations", "spec", "securityContext", "resources", "limits", "requests")
_PLAIN_MAPS = ("labels", "annotations", "nodeSelector", "securityContext")  # A user's key in these may be "env".


def merge(base: dict[str, Any], patch: dict[str, Any], path: FieldPath, *, keeps_nulls: bool = False) -> dict[str, Any]:
    """A new map. `path` says where the user wrote `patch`.

    A null in `patch` removes the key. With `keeps_nulls` it stays, for a result that is itself a patch.
    """
    merged = dict(base)
    for key, value in patch.items():
        here = (*path, key)
        if value is None and keeps_nulls:
            merged[key] = None
        elif value is None:
            merged.pop(key, None)
        elif key in _KEYS:
            merged[key] = _merge_items(key, base.get(key) or [], _maps(value, here), here, keeps_nulls)
        elif key in _ADDED_UP:
            merged[key] = (base.get(key) or []) + _maps(value, here)
        elif key in _MAPS or isinstance(base.get(key), dict):
            if not isinstance(value, dict):
                raise FieldError(here, "expected a map, as in a pod.")
            old = base.get(key) or {}
            if key in _PLAIN_MAPS:
                stays = keeps_nulls or key == "securityContext"  # There a null has yet to undo our own default.
                merged[key] = {name: each for name, each in (old | value).items() if each is not None or stays}
            else:
                merged[key] = merge(old, value, here, keeps_nulls=keeps_nulls)
        else:
            merged[key] = value
    return merged


def _maps(value: object, path: FieldPath) -> list[dict[str, Any]]:
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise FieldError(path, "expected a list of maps, as in a pod.")
    return value


def _merge_items(
    kind: str, base: list[dict[str, Any]], patch: list[dict[str, Any]], path: FieldPath, keeps_nulls: bool
) -> list[dict[str, Any]]:
    key = _KEYS[kind]
    items = {item[key]: item for item in base}
    for index, item in enumerate(patch):
        name = item.get(key)
        if not isinstance(name, str | int):
            raise FieldError((*path, index), f"the field {key} is missing.")
        # Only containers are merged further: half of our volume and half of the user's would be neither.
        old, here = items.get(name, {}), (*path, index)
        items[name] = merge(old, item, here, keeps_nulls=keeps_nulls) if kind in _CONTAINERS else item
    return list(items.values())
