"""The pods of a job."""

from dataclasses import dataclass
from typing import Any

from kubetrain.api.enums import DeviceType
from kubetrain.api.fields import Pattern, described

GPU_RESOURCE = "nvidia.com/gpu"


@dataclass(frozen=True, kw_only=True)
class PodFields:
    replicas: int = described("The number of pods.", 1, minimum=1, maximum=1024)
    accelerator: str | None = described(
        "`cpu` or `gpu`. Default: what `resources` asks for, else `cpu`.",
        None,
        max_length=16,
        pattern=Pattern("(?i:cpu|gpu)", "write cpu or gpu"),
    )
    devices: int | None = described(
        "Devices in each pod; on `cpu`, worker processes. Default: the GPUs in `resources`, else 1.",
        None,
        minimum=1,
        maximum=256,
    )
    resources: dict[str, Any] = described("As in a container. GPUs are added from `accelerator` and `devices`.", dict)
    env: list[dict[str, Any]] = described("As in a container.", list, max_items=512)
    env_from: list[dict[str, Any]] = described("As in a container.", list, max_items=64)
    volumes: list[dict[str, Any]] = described("As in a pod.", list, max_items=64)
    volume_mounts: list[dict[str, Any]] = described("As in a container.", list, max_items=64)
    node_selector: dict[str, str] = described("As in a pod.", dict, max_items=64)
    tolerations: list[dict[str, Any]] = described(
        "As in a pod. A GPU job also tolerates GPU nodes.", list, max_items=64
    )
    service_account_name: str | None = described("As in a pod.", None, max_length=253)
    termination_grace_period_seconds: int = described("How long a pod has to stop.", 120, minimum=0, maximum=86400)
    pod_template: dict[str, Any] = described(
        "`metadata` and `spec` of a pod, merged last. The container that trains is named `trainer`.", dict
    )

    @property
    def requested_gpus(self) -> int:
        """The GPUs that `resources` asks for."""
        for section in ("limits", "requests"):
            amounts = self.resources.get(section)
            if isinstance(amounts, dict) and str(amounts.get(GPU_RESOURCE)).isdecimal():
                return int(amounts[GPU_RESOURCE])
        return 0

    @property
    def device_type(self) -> DeviceType:
        return DeviceType.from_str(self.accelerator or "") or (
            DeviceType.GPU if self.requested_gpus else DeviceType.CPU
        )

    @property
    def device_count(self) -> int:
        return self.devices or self.requested_gpus or 1
