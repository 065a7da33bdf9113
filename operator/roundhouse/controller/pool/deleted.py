"""Keeps a deleted pool in its members' view for a few seconds, in case it is created again."""

import asyncio
from collections.abc import Callable

from roundhouse.api.names import Object

RECREATION_GRACE_SECONDS = 15


class DeletedPools:
    """The pools that were deleted within the grace period, as they last were.

    Their members keep their grants and their held requests meanwhile. `on_expiry` is called with a pool whose
    grace period has ended.
    """

    def __init__(self, on_expiry: Callable[[Object], None]) -> None:
        self._on_expiry = on_expiry
        self._pools: dict[str, tuple[Object, asyncio.TimerHandle]] = {}

    def get(self, name: str) -> Object | None:
        return self._pools[name][0] if name in self._pools else None

    def pool_changed(self, before: Object | None, after: Object | None) -> None:
        """Begin the grace period of a pool that was deleted, or end that of a pool that exists again."""
        name = (after or before or {})["metadata"]["name"]
        if name in self._pools:
            _, timer = self._pools.pop(name)
            timer.cancel()
        if before and not after:
            timer = asyncio.get_running_loop().call_later(RECREATION_GRACE_SECONDS, self._expire, name)
            self._pools[name] = (before, timer)

    def _expire(self, name: str) -> None:
        pool, _ = self._pools.pop(name)
        self._on_expiry(pool)
