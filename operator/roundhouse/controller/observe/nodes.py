"""Keeps what pools need to know of the whole cluster: nodes, volumes, and every pod that holds a device."""

import asyncio
from collections.abc import Callable

from roundhouse.api.names import Object
from roundhouse.kube import kinds
from roundhouse.kube.client import Client
from roundhouse.kube.informer import Cache, Key, key_of
from roundhouse.scheduler.nodes import slim_node, slim_pod, slim_volume


class HardwareWatch:
    """Starts with the first pool, so that a cluster without one pays nothing for it."""

    def __init__(self, client: Client, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self._needed = asyncio.Event()
        self.nodes = Cache(client, kinds.NODE, keep=slim_node, on_change=self._changed)
        self.volumes = Cache(client, kinds.VOLUME, keep=slim_volume, on_change=self._changed)
        self.holders: dict[Key, Object] = {}
        self._pods = Cache(client, kinds.POD, keep=slim_pod, on_change=self._pod_changed)
        self._caches = (self.nodes, self.volumes, self._pods)

    async def run(self) -> None:
        await self._needed.wait()
        async with asyncio.TaskGroup() as tasks:
            for cache in self._caches:
                tasks.create_task(cache.run())
            for cache in self._caches:
                await cache.synced.wait()
            self._on_change()

    def start(self) -> None:
        self._needed.set()

    @property
    def is_synced(self) -> bool:
        return all(cache.synced.is_set() for cache in self._caches)

    def _pod_changed(self, before: Object | None, after: Object | None) -> None:
        was, now = (pod if pod and "spec" in pod else None for pod in (before, after))
        if was:
            del self.holders[key_of(was)]
        if now:
            self.holders[key_of(now)] = now
        self._changed(was, now)

    def _changed(self, before: Object | None, after: Object | None) -> None:
        if _content(before) != _content(after):
            self._on_change()


def _content(item: Object | None) -> Object | None:
    return item and item | {"metadata": item["metadata"] | {"resourceVersion": ""}}
