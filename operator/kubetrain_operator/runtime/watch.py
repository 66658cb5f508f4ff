"""Feeds the cache: kopf's watches for the news, and a list now and then for what they missed."""

import asyncio
import contextlib
import logging
from typing import Any, cast

import kopf

from kubetrain.api.names import GROUP, JOB_LABEL, KIND, PLURAL, VERSION
from kubetrain_operator.model.settings import OperatorSettings
from kubetrain_operator.runtime.cache import Cache
from kubetrain_operator.runtime.client import ApiClient, ApiError, Body, HttpClient, pages

log = logging.getLogger(__name__)
RESYNC_SECONDS = 300
_BETWEEN_LISTS = 10


async def list_all(client: ApiClient, cache: Cache, settings: OperatorSettings) -> None:
    """Jobs come first, so that the pods are never older than the status that speaks of them."""
    namespaces: list[str | None] = [*settings.watch_namespaces] or [None]
    for kind, query in ((KIND, {}), ("Pod", {"labelSelector": JOB_LABEL})):
        for namespace in namespaces:
            uids, version = set(), 0
            async for page in pages(client, kind, namespace, **query):
                version = int(page["metadata"]["resourceVersion"])
                for body in page["items"]:
                    uids.add(body["metadata"]["uid"])
                    cache.put(kind, body)
            cache.keep_only(kind, namespace, uids, version)
    served = set[str]()
    for namespace in namespaces:
        async for page in pages(client, "Service", namespace, labelSelector=JOB_LABEL):
            served.update(*map(_owners_of, page["items"]))
    for uid in cache.jobs.keys() - served:
        cache.lose_service(uid)
    cache.prune()


def _owners_of(body: Body) -> list[str]:
    return [owner["uid"] for owner in body["metadata"].get("ownerReferences", ())]


class Watcher:
    def __init__(self, client: HttpClient, cache: Cache, settings: OperatorSettings) -> None:
        self._client, self._cache, self._settings = client, cache, settings
        self._relisted = asyncio.Event()
        self.synced = asyncio.Event()

    async def resync(self) -> None:
        """When a watch has to start over, kopf says nothing of the objects that vanished meanwhile."""
        while True:
            self._relisted.clear()
            try:
                await list_all(self._client, self._cache, self._settings)
            except ApiError as error:
                log.warning("cannot list jobs and pods: %s", error)
                await asyncio.sleep(2)
                continue
            self.synced.set()
            await asyncio.sleep(_BETWEEN_LISTS)
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._relisted.wait(), RESYNC_SECONDS)

    async def watch(self) -> None:
        """Only event handlers: kopf's other kinds would write annotations and finalizers."""
        await self.synced.wait()  # So the CRD is there. kopf looks for it once.
        registry = kopf.OperatorRegistry()
        kopf.on.login(registry=registry)(self._login)
        kopf.on.event(GROUP, VERSION, PLURAL, id="jobs", registry=registry)(self._on_event)
        kopf.on.event("", "v1", "pods", id="pods", registry=registry)(self._on_event)
        kopf.on.event("", "v1", "services", id="services", registry=registry)(self._on_service)
        namespaces = self._settings.watch_namespaces
        await kopf.operator(
            registry=registry,
            settings=_kopf_settings(),
            standalone=True,
            identity=cast(Any, "kubetrain"),  # Unused without peering, but its default needs a user name to exist.
            clusterwide=not namespaces,
            namespaces=namespaces,
        )

    async def _on_event(self, **context: Any) -> None:
        event, kind = context["event"], context["resource"].kind
        if event["type"] == "DELETED":
            self._cache.remove(kind, event["object"])
        else:
            self._cache.put(kind, event["object"], watched=True)
        if event["type"] is None:
            self._relisted.set()

    async def _on_service(self, **context: Any) -> None:
        if context["event"]["type"] == "DELETED":
            for uid in _owners_of(context["event"]["object"]):
                self._cache.lose_service(uid)

    async def _login(self, **_: Any) -> kopf.ConnectionInfo:
        configuration = self._client.configuration
        return kopf.ConnectionInfo(
            server=configuration.host,
            ca_path=configuration.ssl_ca_cert,
            insecure=not configuration.verify_ssl,
            certificate_path=configuration.cert_file,
            private_key_path=configuration.key_file,
            token=(await self._client.authorization() or "").rpartition(" ")[2] or None,
        )


class _NoDiffs(kopf.AnnotationsDiffBaseStorage):
    """kopf copies each object several times to see what changed, which event handlers never ask."""

    def build(self, **_: Any) -> kopf.BodyEssence:
        return {}


def _kopf_settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.persistence.diffbase_storage = _NoDiffs()
    settings.scanning.disabled = True  # It would need the right to watch all CRDs and namespaces.
    settings.watching.label_selectors["", "v1", "pods"] = JOB_LABEL
    settings.watching.label_selectors["", "v1", "services"] = JOB_LABEL
    settings.watching.chunk_size = 100
    settings.watching.connect_timeout = 10
    settings.watching.server_timeout = 600
    settings.watching.client_timeout = 660
    settings.queueing.idle_timeout = 0.5  # Each object with recent events keeps a task, and its last body, this long.
    return settings
