"""Watches what pools need to know of the whole cluster: nodes, volumes, and every pod that holds a device."""

import asyncio
from collections.abc import Callable

from roundhouse.api.names import Object
from roundhouse.kube import kinds
from roundhouse.kube.client import Client
from roundhouse.kube.informer import Informer, Key, key_of
from roundhouse.scheduler.nodes import slim_node, slim_pod, slim_volume


class NodeObserver:
    """Holds the cluster-wide informers, and calls `on_change` when anything changes that a pool could use.

    The informers start with the first pool, so that a cluster without pools pays nothing for them.
    """

    def __init__(self, client: Client, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self._is_needed = asyncio.Event()
        self.nodes = Informer(client, kinds.NODE, keep=slim_node, on_change=self._changed)
        self.volumes = Informer(client, kinds.VOLUME, keep=slim_volume, on_change=self._changed)
        self.device_pods: dict[Key, Object] = {}
        """The pods of the whole cluster that hold devices."""
        self._pods = Informer(client, kinds.POD, keep=slim_pod, on_change=self._pod_changed)
        self._informers = (self.nodes, self.volumes, self._pods)

    async def run(self) -> None:
        """Wait for `start`, and then watch until cancelled."""
        await self._is_needed.wait()
        async with asyncio.TaskGroup() as tasks:
            for informer in self._informers:
                tasks.create_task(informer.run())
            for informer in self._informers:
                await informer.synced.wait()
            self._on_change()  # No pool is reconciled before this point.

    def start(self) -> None:
        """Let `run` begin to watch. Further calls do nothing."""
        self._is_needed.set()

    @property
    def is_synced(self) -> bool:
        return all(informer.synced.is_set() for informer in self._informers)

    def _pod_changed(self, before: Object | None, after: Object | None) -> None:
        """Update `device_pods` after a change of any pod. A pod without devices counts as absent."""
        holder_before = _if_holding_devices(before)
        holder_after = _if_holding_devices(after)
        if holder_before:
            del self.device_pods[key_of(holder_before)]
        if holder_after:
            self.device_pods[key_of(holder_after)] = holder_after
        self._changed(holder_before, holder_after)

    def _changed(self, before: Object | None, after: Object | None) -> None:
        """Call `on_change`, unless the change was only in fields that the informer does not keep."""
        if _without_version(before) != _without_version(after):
            self._on_change()


def _if_holding_devices(pod: Object | None) -> Object | None:
    """Return the pod if it holds devices. The informer keeps a `spec` for such pods only."""
    return pod if pod and "spec" in pod else None


def _without_version(item: Object | None) -> Object | None:
    """Return the object with a blank `resourceVersion`, so that two versions can be compared by content."""
    if item is None:
        return None
    return item | {"metadata": item["metadata"] | {"resourceVersion": ""}}
