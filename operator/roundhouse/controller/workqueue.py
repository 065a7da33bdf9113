"""A work queue that merges duplicates, never hands one key to two workers, and backs off."""

import asyncio
from collections.abc import Hashable
from typing import Generic, TypeVar

from roundhouse.controller import clock

FIRST_DELAY_SECONDS = 0.25
LONGEST_DELAY_SECONDS = 15
_ALARM_MARGIN_SECONDS = 0.01  # so that the pass finds the time passed

K = TypeVar("K", bound=Hashable)


class WorkQueue(Generic[K]):
    def __init__(self) -> None:
        self._ready: asyncio.Queue[K] = asyncio.Queue()
        self._wanted: set[K] = set()
        self._taken: set[K] = set()
        self._retries: dict[K, tuple[float, asyncio.TimerHandle]] = {}
        self._alarms: dict[K, asyncio.TimerHandle] = {}

    def __len__(self) -> int:
        return len(self._wanted)

    def add(self, key: K) -> None:
        if key not in self._wanted:
            self._wanted.add(key)
            if key not in self._taken:
                self._ready.put_nowait(key)

    def add_at(self, key: K, epoch_seconds: float | None) -> None:
        """Replaces the key's earlier alarm; None only clears it."""
        if earlier := self._alarms.pop(key, None):
            earlier.cancel()
        if epoch_seconds is not None:
            delay = max(epoch_seconds - clock.timestamp(), 0) + _ALARM_MARGIN_SECONDS
            self._alarms[key] = asyncio.get_running_loop().call_later(delay, self.add, key)

    async def take(self) -> K:
        key = await self._ready.get()
        self._wanted.remove(key)
        self._taken.add(key)
        return key

    def done(self, key: K, *, retry: bool) -> None:
        self._taken.remove(key)
        if key in self._wanted:
            self._ready.put_nowait(key)
        delay = FIRST_DELAY_SECONDS
        if key in self._retries:
            last_delay, timer = self._retries.pop(key)
            timer.cancel()
            delay = min(last_delay * 2, LONGEST_DELAY_SECONDS)
        if retry:
            self._retries[key] = (delay, asyncio.get_running_loop().call_later(delay, self.add, key))
