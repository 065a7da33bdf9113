"""The real operator, less kopf and the operations port, as a task on the test's event loop."""

import asyncio
import gc
import logging
from types import FunctionType, ModuleType

from httpx import AsyncClient

from roundhouse.api.config import ClusterConfig
from roundhouse.api.names import SYSTEM_NAMESPACE
from roundhouse.controller.manager import Manager
from tests.support.controller.gateway import Gateway
from tests.support.kube.memory_client import MemoryClient


class OperatorProcess:
    """`values` are the chart's. `name` is the operator's identity in the Lease and in the server's record."""

    def __init__(self, server, loop, name, values):
        self.client = MemoryClient(server, name)
        self._manager = Manager(self.client, ClusterConfig.model_validate(values), SYSTEM_NAMESPACE, name)
        self._task = loop.create_task(self._run())

    def stop(self):
        """Begin to stop as on SIGTERM, which releases the Lease."""
        self._task.cancel()

    def kill(self):
        """Stop with no further request, so the Lease stays held until it expires."""
        self.client.disconnect()
        self._task.cancel()

    def raise_if_crashed(self):
        if self._task.done() and not self._task.cancelled():
            self._task.result()

    def metric(self, name, **labels):
        return self._manager.metrics.registry.get_sample_value(name, labels)

    def remembered_texts(self):
        """Return every string that the operator's objects and tasks refer to, however indirectly."""
        outside = (type, ModuleType, FunctionType, logging.Logger, asyncio.AbstractEventLoop, MemoryClient)
        outside += (AsyncClient, Gateway)  # These lead to the rest of the test's cluster.
        seen, unvisited = {}, [self._manager, self._task]
        while unvisited:
            item = unvisited.pop()
            if id(item) not in seen and not isinstance(item, outside):
                seen[id(item)] = item
                unvisited += gc.get_referents(item)
                if isinstance(item, dict):  # The collector skips keys that are strings.
                    unvisited += item
        return {item for item in seen.values() if isinstance(item, str)}

    async def _run(self):
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._manager.run())
            for informer in self._manager.observer.custom_resources:  # in the real process, kopf feeds these
                tasks.create_task(informer.run())
