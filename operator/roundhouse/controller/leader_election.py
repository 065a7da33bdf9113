"""Elects one active operator through a Lease.

The Kubernetes client has a leader election too. It is not used because it goes on leading after its Lease
has expired if a request hangs, and never releases the Lease. tests/unit/controller/test_leader_election.py
shows both.
"""

import asyncio
import logging
from contextlib import suppress

from roundhouse.api.names import Object
from roundhouse.api.timestamps import format_timestamp
from roundhouse.controller import clock
from roundhouse.kube.client import ApiError, Client
from roundhouse.kube.kinds import LEASE

log = logging.getLogger(__name__)

LEASE_NAME = "roundhouse-operator"
LEASE_DURATION_SECONDS = 15
RENEW_DEADLINE_SECONDS = 10  # less than the duration, so that the leader stops before another may start
RENEW_PERIOD_SECONDS = 4
RETRY_PERIOD_SECONDS = 2


class Lease:
    """One candidate's view of the Lease. Call `acquire`, then lead for as long as `keep` runs."""

    def __init__(self, client: Client, namespace: str, identity: str) -> None:
        self._client = client
        self._namespace = namespace
        self._identity = identity
        self._path = LEASE.path(namespace, LEASE_NAME)
        # The times are by the event loop's clock.
        self._renewed_at = 0.0
        self._observed_version = ""
        self._observed_at = 0.0

    async def acquire(self) -> None:
        """Return once this candidate has taken or renewed the Lease."""
        while not await self._try_to_acquire():  # noqa: ASYNC110
            await asyncio.sleep(RETRY_PERIOD_SECONDS)

    async def keep(self) -> None:
        """Renew the Lease again and again. Return when no renewal has succeeded within the deadline."""
        with suppress(TimeoutError):
            while True:
                async with asyncio.timeout_at(self._renewed_at + RENEW_DEADLINE_SECONDS):
                    await asyncio.sleep(RENEW_PERIOD_SECONDS)
                    await self.acquire()

    async def release(self) -> None:
        """Give up the Lease if this candidate holds it, so that a standby need not wait for it to expire."""
        with suppress(ApiError, TimeoutError):
            async with asyncio.timeout(RETRY_PERIOD_SECONDS):
                lease = await self._client.find(self._path)
                if lease and lease["spec"].get("holderIdentity") == self._identity:
                    await self._update(lease, {"holderIdentity": ""})

    async def _try_to_acquire(self) -> bool:
        """Try once to create, renew or take over the Lease. Returns whether this candidate now holds it."""
        started_at = asyncio.get_running_loop().time()
        now = format_timestamp(clock.now(), "microseconds")
        renewal: Object = {
            "holderIdentity": self._identity,
            "leaseDurationSeconds": LEASE_DURATION_SECONDS,
            "renewTime": now,
        }
        takeover = renewal | {"acquireTime": now}
        try:
            lease = await self._client.find(self._path)
            if lease is None:
                body = {"metadata": {"name": LEASE_NAME}, "spec": takeover}
                await self._client.call("POST", LEASE.path(self._namespace), body)
            elif lease["spec"].get("holderIdentity") == self._identity:
                await self._update(lease, renewal)
            else:
                self._note_version(lease)
                if not self._is_free(lease):
                    return False
                await self._update(lease, takeover)
        except ApiError as error:
            if error.status != 409:  # a conflict only means that another candidate was quicker
                log.warning("Lease %s: %s", LEASE_NAME, error)
            return False
        self._renewed_at = started_at
        return True

    def _note_version(self, lease: Object) -> None:
        """Remember when this candidate first saw the Lease's present version."""
        if lease["metadata"]["resourceVersion"] != self._observed_version:
            self._observed_version = lease["metadata"]["resourceVersion"]
            self._observed_at = asyncio.get_running_loop().time()

    def _is_free(self, lease: Object) -> bool:
        """Return whether the Lease was released, or has not changed for its whole duration.

        The times written in the Lease are not used, since the clocks of two nodes may disagree.
        """
        if not lease["spec"].get("holderIdentity"):
            return True
        duration: int = lease["spec"].get("leaseDurationSeconds", LEASE_DURATION_SECONDS)
        return asyncio.get_running_loop().time() - self._observed_at > duration

    async def _update(self, lease: Object, fields: Object) -> None:
        """Change fields of the Lease's spec. Raises a conflict if the Lease has changed since it was read."""
        await self._client.call("PUT", self._path, lease | {"spec": lease["spec"] | fields})
