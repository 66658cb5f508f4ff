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


def merge(base: dict[str, Any], patch: dict[str, Any], path: FieldPath) -> dict[str, Any]:
    """A new map. A null in `patch` removes the key. `path` says where the user wrote `patch`."""
    merged = dict(base)
    for key, value in patch.items():
        here = (*path, key)
        if value is None:
            merged.pop(key, None)
        elif key in _KEYS:
            merged[key] = _merge_items(key, base.get(key, []), _maps(value, here), here)
        elif key in _ADDED_UP:
            merged[key] = base.get(key, []) + _maps(value, here)
        elif key in _MAPS or isinstance(base.get(key), dict):
            if not isinstance(value, dict):
                raise FieldError(here, "expected a map, as in a pod.")
            plain = key in ("labels", "annotations", "nodeSelector")  # Their keys are the user's, and may be "env".
            merged[key] = {**base.get(key, {}), **value} if plain else merge(base.get(key, {}), value, here)
        else:
            merged[key] = value
    return merged


def _maps(value: object, path: FieldPath) -> list[dict[str, Any]]:
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise FieldError(path, "expected a list of maps, as in a pod.")
    return value


def _merge_items(
    kind: str, base: list[dict[str, Any]], patch: list[dict[str, Any]], path: FieldPath
) -> list[dict[str, Any]]:
    key = _KEYS[kind]
    items = {item[key]: item for item in base}
    for index, item in enumerate(patch):
        name = item.get(key)
        if not isinstance(name, str | int):
            raise FieldError((*path, index), f"the field {key} is missing.")
        # Only containers are merged further: half of our volume and half of the user's would be neither.
        items[name] = merge(items.get(name, {}), item, (*path, index)) if kind in _CONTAINERS else item
    return list(items.values())
