"""The operator's process. If any of its tasks ends, all do, and Kubernetes starts it again."""

import asyncio
import logging
import os
import signal
import socket
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AsyncExitStack
from typing import Any, cast

import kopf
from aiohttp import web

from roundhouse.api.config import ClusterConfig
from roundhouse.api.names import GROUP, VERSION
from roundhouse.controller import clock
from roundhouse.controller.admin_key import ensure_admin_key
from roundhouse.controller.allocation.board import Board
from roundhouse.controller.apply import Writer
from roundhouse.controller.endpoint.reconciler import Reconciler
from roundhouse.controller.leader_election import Lease
from roundhouse.controller.metrics import EndpointPods, EndpointStates, Metrics, PoolStates
from roundhouse.controller.observe.informers import Observer
from roundhouse.controller.pool.reconciler import PoolReconciler
from roundhouse.controller.workqueue import K, WorkQueue
from roundhouse.diagnosis.findings import quoted
from roundhouse.kube.client import ApiError, Client
from roundhouse.kube.informer import Key, key_of
from roundhouse.kube.kinds import ENDPOINT
from roundhouse.ops_server import Address, listen, operations_app

log = logging.getLogger(__name__)

WORKERS = 8
POOL_WORKERS = 2
RESYNC_SECONDS = 300


def run(config: ClusterConfig, namespace: str, ops_address: tuple[str, int]) -> None:
    asyncio.run(_run(config, namespace, ops_address))


async def _run(config: ClusterConfig, namespace: str, ops_address: tuple[str, int]) -> None:
    async with AsyncExitStack() as cleanup:
        client = await Client.connect()
        cleanup.push_async_callback(client.close)
        operator = _Operator(client, config, namespace)
        app = operations_app(operator.metrics.render, operator.not_ready_reason)
        await listen(cleanup, web.AppRunner(app, access_log=None), Address(*ops_address))
        cleanup.push_async_callback(operator.lease.release)

        stop = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):  # until kopf takes them over
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        parts = (stop.wait(), operator.observer.run(), operator.lead(), operator.run_kopf(stop))
        watches = [cache.run() for cache in operator.observer.custom_resources]
        tasks = [asyncio.create_task(part) for part in (*parts, *watches)]
        ended, running = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in running:
            task.cancel()
        await asyncio.wait(running)
        for task in ended:
            task.result()


class _Operator:
    def __init__(self, client: Client, config: ClusterConfig, namespace: str) -> None:
        self._client = client
        self._config = config
        self._namespace = namespace
        self._queue: WorkQueue[Key] = WorkQueue()
        self._pool_queue: WorkQueue[str] = WorkQueue()
        self.metrics = Metrics()
        self.observer = Observer(client, config, namespace, self._queue.add, self._pool_queue.add)
        self._identity = os.environ.get("POD_NAME") or f"{socket.gethostname()}-{os.getpid()}"
        self.lease = Lease(client, namespace, self._identity)
        own = {cache.kind.name: cache for cache in (self.observer.endpoints, self.observer.pools)}
        self._writer = Writer(client, self.observer.labelled | own, self.metrics)
        self.metrics.unheard_gateways.set_function(lambda: self.observer.gateways.book.unheard)
        self.metrics.queue_depth.set_function(self._queue.__len__)

    def not_ready_reason(self) -> str | None:
        return None if self.observer.is_synced() else "not synced yet"

    async def run_kopf(self, stop: asyncio.Event) -> None:
        await self.observer.until_synced()  # kopf looks for the CRD only once
        registry = kopf.OperatorRegistry()

        @kopf.on.login(registry=registry)
        def login(**arguments: Any) -> kopf.ConnectionInfo | None:
            return kopf.login_with_service_account(**arguments) or kopf.login_with_kubeconfig(**arguments)

        # No other kind of handler: they keep state in the object, or add a finalizer.
        @kopf.on.event(GROUP, VERSION, ENDPOINT.plural, registry=registry)
        async def enqueue(namespace: str | None, name: str | None, **_: Any) -> None:
            self._queue.add((namespace or "", name or ""))

        @kopf.on.cleanup(registry=registry)
        async def stop_the_rest(**_: Any) -> None:
            stop.set()

        settings = kopf.OperatorSettings()
        settings.scanning.disabled = True
        settings.posting.enabled = False
        settings.watching.server_timeout = 300
        settings.watching.client_timeout = 330
        settings.watching.connect_timeout = 10
        namespaces = self._config.watch_namespaces
        await kopf.operator(
            registry=registry,
            settings=settings,
            standalone=True,
            identity=cast(Any, self._identity),  # or it asks for a user name, which the image lacks
            clusterwide=not namespaces,
            namespaces=namespaces,
        )

    async def lead(self) -> None:
        """Works while it holds the Lease, and stands by with warm caches while it does not."""
        await self.observer.until_synced()
        await self.observer.gateways.until_heard()
        endpoints, pods = self.observer.endpoints, self.observer.labelled["Pod"]
        states = (EndpointStates(endpoints), EndpointPods(endpoints, pods), PoolStates(self.observer.pools))
        while True:
            await self.lease.acquire()
            log.info("this operator is now the active one")
            self.metrics.leader.set(1)
            for collector in states:
                self.metrics.registry.register(collector)
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(job) for job in self._jobs()]
                await self.lease.keep()
                for task in tasks:
                    task.cancel()
            for collector in states:
                self.metrics.registry.unregister(collector)
            self.metrics.leader.set(0)
            log.warning("lost the Lease; standing by")

    def _jobs(self) -> list[Coroutine[None, None, None]]:
        """With a new board each time, as another operator may have led in between."""
        board = Board(self._queue.add, self._pool_queue.add, clock.timestamp())
        shared = (self.observer, self._writer, board)
        endpoints = Reconciler(*shared, self._queue, self._config, self._namespace, self.metrics)
        pools = PoolReconciler(*shared, self._pool_queue, self._config, self.metrics)
        return [
            ensure_admin_key(self._client, self._namespace),
            self._resync(),
            *(self._work(self._queue, endpoints.reconcile, "/".join) for _ in range(WORKERS)),
            *(self._work(self._pool_queue, pools.reconcile, "pool {}".format) for _ in range(POOL_WORKERS)),
        ]

    async def _resync(self) -> None:
        while True:
            for endpoint in self.observer.endpoints:
                self._queue.add(key_of(endpoint))
            for pool in self.observer.pools:
                self._pool_queue.add(pool["metadata"]["name"])
            await asyncio.sleep(RESYNC_SECONDS)

    async def _work(
        self, queue: WorkQueue[K], reconcile: Callable[[K], Awaitable[bool]], named: Callable[[K], str]
    ) -> None:
        while True:
            key = await queue.take()
            result = "error"
            try:
                with self.metrics.pass_seconds.time():
                    result = "success" if await reconcile(key) else "refused"
            except ApiError as error:
                log.warning("%s: %s; trying again", named(key), quoted(str(error)))
            except Exception:  # one endpoint must not stop the others
                log.exception("%s: the pass failed; trying again", named(key))
            finally:
                self.metrics.passes.labels(result).inc()
                queue.done(key, retry=result != "success")
