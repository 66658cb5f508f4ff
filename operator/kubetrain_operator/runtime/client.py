"""The one door to the API server. It speaks plain dicts, since the client's typed models refuse valid pods."""

import asyncio
import json
import os
from collections.abc import AsyncIterator
from typing import Any, Protocol
from urllib.parse import urlencode

import aiohttp
from kubernetes.aio import config
from kubernetes.aio.client import Configuration
from kubernetes.aio.client.rest import RESTClientObject

from kubetrain.api.names import API_VERSION, KIND, PLURAL
from kubetrain_operator.runtime.instruments import count_request

Body = dict[str, Any]

_RESOURCES = {
    KIND: (f"/apis/{API_VERSION}", PLURAL),
    "Pod": ("/api/v1", "pods"),
    "Service": ("/api/v1", "services"),
    "Secret": ("/api/v1", "secrets"),
    "Event": ("/api/v1", "events"),
    "Lease": ("/apis/coordination.k8s.io/v1", "leases"),
    "NetworkPolicy": ("/apis/networking.k8s.io/v1", "networkpolicies"),
}
_TIMEOUT = aiohttp.ClientTimeout(total=60, sock_connect=5)
_PAGE = 100
UNREACHABLE = 0


class ApiError(Exception):
    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code, self.message = code, message


class ApiClient(Protocol):
    async def request(self, method: str, path: str, body: Body | None = None, /, **query: str) -> Body:
        """Raises ApiError, with the code UNREACHABLE if there was no answer."""


def path_of(kind: str, namespace: str | None, *rest: str) -> str:
    root, plural = _RESOURCES[kind]
    return "/".join((root, *(("namespaces", namespace) if namespace else ()), plural, *rest))


def collection_of(body: Body) -> str:
    """The path under which this object is made. Several API groups have a kind named PodGroup."""
    kind, namespace = body["kind"], body["metadata"]["namespace"]
    if kind in _RESOURCES:
        return path_of(kind, namespace)
    return f"/apis/{body['apiVersion']}/namespaces/{namespace}/{kind.lower()}s"


async def get(client: ApiClient, kind: str, namespace: str, name: str) -> Body | None:
    try:
        return await client.request("GET", path_of(kind, namespace, name))
    except ApiError as error:
        if error.code == 404:
            return None
        raise


async def pages(client: ApiClient, kind: str, namespace: str | None, **query: str) -> AsyncIterator[Body]:
    """A list, a little at a time, so that a large one is never in memory whole."""
    more: dict[str, str] = {}
    while True:
        page = await client.request("GET", path_of(kind, namespace), limit=str(_PAGE), **query, **more)
        yield page
        if not page["metadata"].get("continue"):
            return
        more = {"continue": page["metadata"]["continue"]}


class HttpClient:
    def __init__(self, configuration: Configuration) -> None:
        self.configuration = configuration
        configuration.client_session_kwargs = {"trust_env": False}  # Or each request reads ~/.netrc, in a thread.
        self._rest = RESTClientObject(configuration)

    @staticmethod
    async def connect() -> "HttpClient":
        """With the pod's service account, or outside a cluster with the kubeconfig."""
        configuration = Configuration()
        if "KUBERNETES_SERVICE_HOST" in os.environ:
            config.load_incluster_config(client_configuration=configuration)
        else:
            await config.load_kube_config(client_configuration=configuration)
        return HttpClient(configuration)

    async def authorization(self) -> str | None:
        """The header's value. A service account's token is read again as it rotates."""
        return await self.configuration.get_api_key_with_prefix("BearerToken", alias="authorization")

    async def request(self, method: str, path: str, body: Body | None = None, /, **query: str) -> Body:
        headers = {
            "Content-Type": "application/merge-patch+json" if method == "PATCH" else "application/json",
            "User-Agent": "kubetrain-operator",
        }
        if authorization := await self.authorization():
            headers["Authorization"] = authorization
        url = f"{self.configuration.host}{path}?{urlencode(query)}"
        try:
            response = await self._rest.request(method, url, headers, body, _request_timeout=_TIMEOUT)
            data = await response.read()
        except (aiohttp.ClientError, asyncio.TimeoutError, OSError) as error:
            count_request(UNREACHABLE)
            raise ApiError(UNREACHABLE, f"no answer from the API server: {error!r}") from error
        count_request(response.status)
        try:
            answer: Body = json.loads(data)
        except ValueError:  # From a proxy, or for a path that is not served.
            raise ApiError(response.status, data[:500].decode(errors="replace")) from None
        if response.status >= 300:
            raise ApiError(response.status, answer.get("message", ""))
        return answer

    async def close(self) -> None:
        await self._rest.close()
