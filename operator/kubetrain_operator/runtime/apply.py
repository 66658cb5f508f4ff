"""Carries out one action of a plan. Each write names the UID that it is meant for."""

from kubetrain.api.names import KIND, MEMBERSHIP_ANNOTATION
from kubetrain_operator.model.job import TrainingJob
from kubetrain_operator.model.pod import REMINDER_ANNOTATION, Pod
from kubetrain_operator.model.text import clip
from kubetrain_operator.plan.actions import Action, Announce, Create, Delete, DeleteJob, Halt
from kubetrain_operator.plan.scene import Refusal
from kubetrain_operator.runtime.cache import Cache
from kubetrain_operator.runtime.client import ApiClient, ApiError, Body, get, path_of

_POLICY_WORDS = ("admission webhook", "ValidatingAdmissionPolicy")


async def apply(client: ApiClient, cache: Cache, job: TrainingJob, action: Action) -> Refusal | None:
    match action:
        case Create(body):
            return await _create(client, cache, job, body)
        case Announce(pod, membership, reminder):
            annotations = {MEMBERSHIP_ANNOTATION: membership, **({REMINDER_ANNOTATION: reminder} if reminder else {})}
            metadata = {"uid": pod.uid, "annotations": annotations}
            await _change(client, cache, pod, "PATCH", {"metadata": metadata})
        case Halt(pod):
            await _change(
                client, cache, pod, "PATCH", {"metadata": {"uid": pod.uid}, "spec": {"activeDeadlineSeconds": 1}}
            )
        case Delete(pod, force):
            options = {"preconditions": {"uid": pod.uid}, **({"gracePeriodSeconds": 0} if force else {})}
            await _change(client, cache, pod, "DELETE", options)
        case DeleteJob():
            # With the version, a time to live that was raised a moment ago still holds.
            unchanged = {"uid": job.uid, "resourceVersion": str(job.version)}
            await client.request("DELETE", path_of(KIND, job.namespace, job.name), {"preconditions": unchanged})
            cache.forget_job(job.uid)
    return None


async def _create(client: ApiClient, cache: Cache, job: TrainingJob, body: Body) -> Refusal | None:
    kind, name = body["kind"], body["metadata"]["name"]
    try:
        # Strict, or a misspelt field in a pod template would be dropped without a word.
        created: Body | None = await client.request(
            "POST", path_of(kind, job.namespace), body, fieldValidation="Strict"
        )
    except ApiError as error:
        if error.code in (400, 403, 413, 422) or "failed calling webhook" in error.message:
            invalid = error.code in (400, 413, 422) and not any(words in error.message for words in _POLICY_WORDS)
            return Refusal(clip(error.message, 2000), final=invalid and kind == "Pod")
        if error.code != 409:
            if kind == "Pod" and not 400 <= error.code < 500:  # It may have been made all the same.
                cache.accounted_for.pop(job.uid, None)
            raise
        created = await get(client, kind, job.namespace, name) if kind == "Pod" else None
        if kind == "Pod" and (created is None or Pod.parse(created).owner != job.uid):
            return Refusal(error.message, final=False)
    if created and kind == "Pod":
        cache.put(kind, created)
    return None


async def _change(client: ApiClient, cache: Cache, pod: Pod, method: str, body: Body) -> None:
    try:
        cache.put("Pod", await client.request(method, path_of("Pod", pod.namespace, pod.name), body))
    except ApiError as error:
        if error.code != 404:
            raise
        cache.forget_pod(pod)
