"""One active operator, elected through a Lease."""

import asyncio
import logging
from contextlib import suppress

from roundhouse.api.names import Object
from roundhouse.controller import clock
from roundhouse.kube.client import ApiError, Client
from roundhouse.kube.kinds import LEASE

log = logging.getLogger(__name__)

NAME = "roundhouse-operator"
DURATION_SECONDS = 15
GIVE_UP_SECONDS = 10  # less than the duration, so the holder stops before another may start
RETRY_SECONDS = 2
RENEW_SECONDS = 4


class Lease:
    def __init__(self, client: Client, namespace: str, identity: str) -> None:
        self._client = client
        self._namespace = namespace
        self._identity = identity
        self._renewed_at = 0.0
        self._last_seen = ("", 0.0)

    async def acquire(self) -> None:
        while not await self._try():  # noqa: ASYNC110
            await asyncio.sleep(RETRY_SECONDS)

    async def keep(self) -> None:
        """Renews the Lease, and returns when that has failed for too long."""
        with suppress(TimeoutError):
            while True:
                async with asyncio.timeout_at(self._renewed_at + GIVE_UP_SECONDS):
                    await asyncio.sleep(RENEW_SECONDS)
                    await self.acquire()

    async def release(self) -> None:
        """Lets a successor start at once."""
        with suppress(ApiError, TimeoutError):
            async with asyncio.timeout(RETRY_SECONDS):
                lease = await self._client.find(LEASE.path(self._namespace, NAME))
                if lease and lease["spec"].get("holderIdentity") == self._identity:
                    await self._replace(lease, {"holderIdentity": ""})

    async def _try(self) -> bool:
        began = asyncio.get_running_loop().time()
        now = f"{clock.now():%Y-%m-%dT%H:%M:%S.%fZ}"
        claim: Object = {
            "holderIdentity": self._identity,
            "leaseDurationSeconds": DURATION_SECONDS,
            "renewTime": now,
        }
        try:
            lease = await self._client.find(LEASE.path(self._namespace, NAME))
            if lease is None:
                body = {"metadata": {"name": NAME}, "spec": claim | {"acquireTime": now}}
                await self._client.call("POST", LEASE.path(self._namespace), body)
            elif lease["spec"].get("holderIdentity") == self._identity:
                await self._replace(lease, claim)
            elif self._is_free(lease):
                await self._replace(lease, claim | {"acquireTime": now})
            else:
                return False
        except ApiError as error:
            if error.status != 409:  # another candidate was quicker
                log.warning("Lease %s: %s", NAME, error)
            return False
        self._renewed_at = began
        return True

    def _is_free(self, lease: Object) -> bool:
        """By how long it has looked the same from here, since nodes' clocks may disagree."""
        version, now = lease["metadata"]["resourceVersion"], asyncio.get_running_loop().time()
        if version != self._last_seen[0]:
            self._last_seen = (version, now)
        duration = lease["spec"].get("leaseDurationSeconds", DURATION_SECONDS)
        return not lease["spec"].get("holderIdentity") or now - self._last_seen[1] > duration

    async def _replace(self, lease: Object, fields: Object) -> None:
        await self._client.call(
            "PUT", LEASE.path(self._namespace, NAME), lease | {"spec": lease["spec"] | fields}
        )
