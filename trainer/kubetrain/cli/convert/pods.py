"""The parts that both kinds of Kubeflow job share."""

import re
from typing import Any

from kubetrain.api.devices import device_requests
from kubetrain.api.names import TRAINER_CONTAINER
from kubetrain.cli.convert.fields import Fields

_LAUNCHES_MPI = re.compile(r"(^|[\s/])(mpirun|mpiexec|horovodrun)(\s|$)")


def command_of(container: Fields) -> list[str]:
    command, arguments = container.take("command", list[str]), container.take("args", list[str], [])
    if not command:
        raise container.refusal(
            "command", "there is none, and the image's entrypoint cannot be known here. Write it out."
        )
    if any(_LAUNCHES_MPI.search(word) for word in (*command, *arguments)):
        raise container.refusal("command", "it starts MPI, which needs a launcher pod and ssh. Start it with torchrun.")
    return [*command, *arguments]


def _devices_from(holder: Fields, key: str) -> int | None:
    """None means one for each GPU, which is also what `auto` and `gpu` mean on a GPU."""
    if (given := holder.rest.get(key)) in ("auto", "gpu", "cpu"):
        holder.drop(key)
        if given != "gpu":
            holder.note(key, f"{given} becomes one process for each GPU, or one in all. For more, set spec.devices.")
    devices: int | None = holder.take(key, int)
    return devices


def pod_fields(template: Fields, main_name: str) -> tuple[dict[str, Any], Fields | None]:
    """The spec's fields for a pod template, and its main container, whose command is the caller's to take."""
    pod = template.part("spec")
    containers = pod.parts("containers")
    main = next((each for each in containers if each.rest.get("name") == main_name), next(iter(containers), None))
    for key in ("restartPolicy", "hostname", "subdomain"):
        if pod.rest.pop(key, None):
            pod.note(key, "not carried over: kubetrain sets this itself.")
    spec = pod.take_all(
        imagePullSecrets=list,
        volumes=list,
        nodeSelector=dict,
        tolerations=list,
        serviceAccountName=str,
        terminationGracePeriodSeconds=int,
    )
    if spec.get("serviceAccountName") and "automountServiceAccountToken" not in pod.rest:
        pod.note(
            "serviceAccountName", "its API token is not mounted, unless podTemplate sets automountServiceAccountToken."
        )
    others = [each.take_the_rest() for each in containers if each is not main]
    if main:
        main.drop("name")
        spec = main.take_all(image=str, resources=dict, env=list, envFrom=list, volumeMounts=list) | spec
        extras = {key: main.rest.pop(key) for key in list(main.rest) if key not in ("command", "args")}
        others = [{"name": TRAINER_CONTAINER, **extras}] * bool(extras) + others
    metadata = template.part("metadata").take_all(labels=dict, annotations=dict)
    spec["podTemplate"] = {"metadata": metadata, "spec": pod.take_the_rest() | {"containers": others}}
    return spec, main


def fit_devices(spec: dict[str, Any], holder: Fields, key: str) -> None:
    devices = _devices_from(holder, key)
    asked = {request.devices for request in device_requests(spec.get("resources") or {})}
    if devices and asked - {devices}:
        # `devices` would also change the GPUs that are asked for.
        spec["env"] = [{"name": "PET_NPROC_PER_NODE", "value": str(devices)}, *spec.get("env", [])]
    else:
        spec["devices"] = devices
