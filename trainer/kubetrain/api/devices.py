"""The names under which device plugins offer accelerators to Kubernetes."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from kubetrain.api.enums import DeviceType

DEFAULT_RESOURCES = {
    DeviceType.GPU: "nvidia.com/gpu",
    DeviceType.TPU: "google.com/tpu",
    DeviceType.IPU: "c600.graphcore.ai/ipu",
}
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
