"""Reads how many GPUs a job's resource claims ask for. A claim's name does not tell GPUs from network cards."""

import re

from kubetrain_operator.model.job import TrainingJob
from kubetrain_operator.plan.scene import ClaimedGpus
from kubetrain_operator.runtime.client import ApiClient, ApiError, Body

_VERSIONS = ("v1", "v1beta2", "v1beta1")
_GPU_CLASSES = re.compile(r"(gpu|mig)\.nvidia\.com|gpu\.amd\.com")


async def claimed_gpus(client: ApiClient, job: TrainingJob) -> ClaimedGpus:
    counts: list[int | None] = []
    for kind, name in job.device_claims:
        if (body := await _read(client, job.namespace, kind, name)) is None:
            return ClaimedGpus(None, missing=f'{kind} "{name}"')
        claim = body["spec"].get("spec", body["spec"])
        for request in claim.get("devices", {}).get("requests", ()):
            # Before v1beta2, a request's fields were its own. Of alternatives, only what all of them give is certain.
            options = request.get("firstAvailable") or [request.get("exactly", request)]
            if all(_GPU_CLASSES.fullmatch(each.get("deviceClassName", "")) for each in options):
                takes_all = any(each.get("allocationMode") == "All" for each in options)
                counts.append(None if takes_all else min(each.get("count", 1) for each in options))
    return ClaimedGpus(None if None in counts else sum(filter(None, counts)))


async def _read(client: ApiClient, namespace: str, kind: str, name: str) -> Body | None:
    for version in _VERSIONS:
        path = f"/apis/resource.k8s.io/{version}/namespaces/{namespace}/{kind.lower()}s/{name}"
        try:
            return await client.request("GET", path)
        except ApiError as error:
            if error.code != 404:
                raise
    return None
