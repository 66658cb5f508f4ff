"""Lays a job's fields over those of its profile. The operator and the command line must see the same job."""

import json
from typing import Any

from kubetrain.api.merge import merge
from kubetrain.api.status import Profile

_SECTIONS = ("requests", "limits")


def with_profile(written: dict[str, Any], profile: Profile | None) -> dict[str, Any]:
    return layered(json.loads(profile.fields), written) if profile else written


def layered(under: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    """Both are fields of a spec, and `over` wins."""
    if (resources := under.get("resources")) and isinstance(own := over.get("resources"), dict):
        # A request from one of them and a limit from the other could make a pod that is refused.
        named = {name for section in _SECTIONS if isinstance(own.get(section), dict) for name in own[section]}
        kept = {
            section: {name: amount for name, amount in amounts.items() if name not in named}
            for section in _SECTIONS
            if (amounts := resources.get(section))
        }
        under = {**under, "resources": resources | kept}
    return over | merge(under, {key: over[key] for key in under if key in over}, ("spec",), keeps_nulls=True)
