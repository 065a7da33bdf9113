"""A work queue that merges duplicates, never hands one key to two workers, and backs off."""

import asyncio
from collections.abc import Hashable
from typing import Generic, TypeVar

from roundhouse.controller import clock

FIRST_RETRY_SECONDS = 0.25
MAX_RETRY_SECONDS = 15
_REQUEUE_MARGIN_SECONDS = 0.01  # so that the reconcile never runs just before the time that it waits for

K = TypeVar("K", bound=Hashable)


class WorkQueue(Generic[K]):
    """The keys that need a reconcile. A worker calls `take`, reconciles the key, and then calls `done`."""

    def __init__(self) -> None:
        self._ready: asyncio.Queue[K] = asyncio.Queue()
        self._pending: set[K] = set()
        """Keys that were added and not taken since. A key in progress enters `_ready` only at `done`."""
        self._in_progress: set[K] = set()
        self._retries: dict[K, tuple[float, asyncio.TimerHandle]] = {}
        """For each key whose last reconcile failed, the delay before its retry and the timer for it."""
        self._requeue_timers: dict[K, asyncio.TimerHandle] = {}

    def __len__(self) -> int:
        """Return the number of keys that wait for a reconcile."""
        return len(self._pending)

    def add(self, key: K) -> None:
        """Queue the key, unless it is queued already. A key that is in progress is queued after `done`."""
        if key not in self._pending:
            self._pending.add(key)
            if key not in self._in_progress:
                self._ready.put_nowait(key)

    def add_at(self, key: K, timestamp: float | None) -> None:
        """Queue the key at `timestamp`, in seconds since the epoch.

        This cancels the timer of any earlier `add_at` for the key. With None, no new timer is set.
        """
        if earlier := self._requeue_timers.pop(key, None):
            earlier.cancel()
        if timestamp is not None:
            delay = max(timestamp - clock.timestamp(), 0) + _REQUEUE_MARGIN_SECONDS
            self._requeue_timers[key] = asyncio.get_running_loop().call_later(delay, self.add, key)

    async def take(self) -> K:
        """Wait for the next key. No other worker gets it until `done` is called for it."""
        key = await self._ready.get()
        self._pending.remove(key)
        self._in_progress.add(key)
        return key

    def done(self, key: K, *, retry: bool) -> None:
        """End the work on a key. With `retry`, requeue it after a delay that doubles at each failure."""
        self._in_progress.remove(key)
        if key in self._pending:
            self._ready.put_nowait(key)
        delay = FIRST_RETRY_SECONDS
        if key in self._retries:
            last_delay, timer = self._retries.pop(key)
            timer.cancel()
            delay = min(last_delay * 2, MAX_RETRY_SECONDS)
        if retry:
            self._retries[key] = (delay, asyncio.get_running_loop().call_later(delay, self.add, key))
