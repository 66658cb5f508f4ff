"""Lets one replica of the operator work at a time."""

import asyncio
import contextlib
import logging
import time

from kubetrain.api.times import format_time
from kubetrain_operator.runtime.client import ApiClient, ApiError, Body, get, path_of

log = logging.getLogger(__name__)

DURATION = 20  # The others wait this long after the last renewal that they saw.
RENEW_DEADLINE = 15  # The holder stops this long after its last renewal, so before another can start.
_PERIOD = 2


class LeaseLost(Exception):
    pass


class Lease:
    """Times are measured on our own clock from when a change was seen, so the nodes' clocks need not agree."""

    def __init__(self, client: ApiClient, namespace: str, name: str, identity: str) -> None:
        self._client, self._namespace, self._name, self._identity = client, namespace, name, identity
        self._seen: tuple[Body | None, float] = (None, 0.0)
        self._renewed_at = 0.0
        self.held = False
        self.answered_at: float | None = None

    async def acquire(self) -> None:
        while not await self._try(RENEW_DEADLINE):
            await asyncio.sleep(_PERIOD)
        self.held = True
        log.info("leading, as %s", self._identity)

    async def keep(self) -> None:
        while True:
            await asyncio.sleep(_PERIOD)
            left = self._renewed_at + RENEW_DEADLINE - time.monotonic()
            if left <= 0:
                raise LeaseLost(f"could not renew the lease for {RENEW_DEADLINE} s")
            await self._try(min(left, RENEW_DEADLINE / 2))

    async def release(self) -> None:
        """Spares the next leader the wait."""
        with contextlib.suppress(ApiError, asyncio.TimeoutError):
            await asyncio.wait_for(self._give_up(), _PERIOD)

    async def _give_up(self) -> None:
        lease = await get(self._client, "Lease", self._namespace, self._name)
        if lease and lease["spec"].get("holderIdentity") == self._identity:
            await self._client.request("PUT", path_of("Lease", self._namespace, self._name), {**lease, "spec": {}})

    async def _try(self, seconds: float) -> bool:
        started = time.monotonic()
        try:
            ours = await asyncio.wait_for(self._claim(), seconds)
        except (ApiError, asyncio.TimeoutError) as error:
            log.warning("cannot claim the lease: %r", error)
            return False
        if ours:
            self._renewed_at = started
        return ours

    async def _claim(self) -> bool:
        lease = await get(self._client, "Lease", self._namespace, self._name)
        now = self.answered_at = time.monotonic()
        spec = lease.get("spec", {}) if lease else {}
        if spec != self._seen[0]:
            self._seen = (spec, now)
        holder = spec.get("holderIdentity")
        if holder and holder != self._identity:
            if self.held:
                raise LeaseLost(f"{holder} has taken the lease")
            if now - self._seen[1] < DURATION:
                return False
        renewed = format_time(time.time(), "microseconds")
        ours = {"holderIdentity": self._identity, "leaseDurationSeconds": DURATION, "renewTime": renewed}
        if lease:  # It carries its resourceVersion, so of two rivals only one succeeds.
            await self._client.request("PUT", path_of("Lease", self._namespace, self._name), {**lease, "spec": ours})
        else:
            new = {"metadata": {"name": self._name}, "spec": ours}
            await self._client.request("POST", path_of("Lease", self._namespace), new)
        return True
