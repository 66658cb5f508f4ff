"""The names under which device plugins offer accelerators to Kubernetes."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from kubetrain.api.enums import DeviceType
from kubetrain.api.errors import FieldError

if TYPE_CHECKING:
    from kubetrain.api.spec import Spec

DEFAULT_RESOURCES = {
    DeviceType.GPU: "nvidia.com/gpu",
    DeviceType.TPU: "google.com/tpu",
    DeviceType.IPU: "c600.graphcore.ai/ipu",
}
_RESOURCES = ("spec", "resources")
_NAMES = {
    DeviceType.GPU: r"nvidia\.com/(gpu|gpu\.shared|mig-.+)|amd\.com/(gpu|gpu-.+|[sdtqc]px_nps\d)",
    DeviceType.TPU: r"google\.com/tpu",
    DeviceType.IPU: r"([a-z0-9-]+\.)?graphcore\.ai/ipu",
}


class DeviceRequest(NamedTuple):
    resource: str
    kind: DeviceType
    amount: int

    @property
    def devices(self) -> int:
        """Several time slices may all be of one GPU, so they make one device."""
        return 1 if self.resource.endswith(".shared") else self.amount

    @property
    def tolerations(self) -> list[dict[str, str]]:
        """Nodes are tainted with their resource's name, or, where GPUs are sliced, with that of a whole one."""
        whole = [f"{self.resource.partition('/')[0]}/gpu"] if self.kind == DeviceType.GPU else []
        taints = dict.fromkeys([self.resource, *whole])
        return [{"key": key, "operator": "Exists", "effect": "NoSchedule"} for key in taints]


def request_of(spec: "Spec") -> DeviceRequest | None:
    """What each of a job's pods asks for."""
    kind, count, requests = spec.device_type, spec.device_count, device_requests(spec.resources)
    if not requests:
        return None if kind == DeviceType.CPU else DeviceRequest(DEFAULT_RESOURCES[kind], kind, count)
    first, *others = requests
    if others:
        raise FieldError(_RESOURCES, f"it asks for both {first.resource} and {others[0].resource}. Keep one.")
    if (first.kind, first.devices) != (kind, count):
        raise FieldError(
            _RESOURCES,
            f"it asks for {first.amount} of {first.resource}, but accelerator and devices ask for {count} "
            f"{kind.lower()}. Remove one of them, or make them agree.",
        )
    return first


def device_requests(resources: Mapping[str, Any]) -> list[DeviceRequest]:
    """The accelerators in a container's `resources`."""
    amounts: dict[str, Any] = {}
    for section in ("requests", "limits"):
        if isinstance(written := resources.get(section), dict):
            amounts |= written
    return [
        DeviceRequest(name, kind, int(amount))
        for name, amount in amounts.items()
        for kind, pattern in _NAMES.items()
        if re.fullmatch(pattern, str(name)) and re.fullmatch(r"0*[1-9][0-9]{0,8}", str(amount))
    ]
