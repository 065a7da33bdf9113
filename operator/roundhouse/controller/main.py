"""The operator's process. If any of its tasks ends, all do, and Kubernetes starts it again."""

import asyncio
import os
import signal
import socket
from contextlib import AsyncExitStack
from typing import Any, cast

import kopf
from aiohttp import web

from roundhouse.api.config import ClusterConfig
from roundhouse.controller.manager import Manager
from roundhouse.kube.client import Client
from roundhouse.ops_server import Address, listen, operations_app


def run(config: ClusterConfig, namespace: str, ops_address: tuple[str, int]) -> None:
    asyncio.run(_run(config, namespace, ops_address))


async def _run(config: ClusterConfig, namespace: str, ops_address: tuple[str, int]) -> None:
    async with AsyncExitStack() as cleanup:
        client = await Client.connect()
        cleanup.push_async_callback(client.close)
        identity = os.environ.get("POD_NAME") or f"{socket.gethostname()}-{os.getpid()}"
        manager = Manager(client, config, namespace, identity)
        app = operations_app(manager.metrics.render, manager.not_ready_reason)
        await listen(cleanup, web.AppRunner(app, access_log=None), Address(*ops_address))

        stop = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):  # until kopf takes them over
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        parts = (stop.wait(), manager.run(), _run_kopf(manager, config, identity, stop))
        watches = [cache.run() for cache in manager.observer.custom_resources]
        tasks = [asyncio.create_task(part) for part in (*parts, *watches)]
        ended, running = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in running:
            task.cancel()
        await asyncio.wait(running)
        for task in ended:
            task.result()


async def _run_kopf(manager: Manager, config: ClusterConfig, identity: str, stop: asyncio.Event) -> None:
    await manager.observer.until_synced()  # kopf looks for the CRD only once
    registry = kopf.OperatorRegistry()

    @kopf.on.login(registry=registry)
    def login(**arguments: Any) -> kopf.ConnectionInfo | None:
        return kopf.login_with_service_account(**arguments) or kopf.login_with_kubeconfig(**arguments)

    @kopf.on.cleanup(registry=registry)
    async def stop_the_rest(**_: Any) -> None:
        stop.set()

    settings = kopf.OperatorSettings()
    settings.scanning.disabled = True
    settings.posting.enabled = False
    settings.watching.server_timeout = 300
    settings.watching.client_timeout = 330
    settings.watching.connect_timeout = 10
    namespaces = config.watch_namespaces
    await kopf.operator(
        registry=registry,
        settings=settings,
        standalone=True,
        identity=cast(Any, identity),  # or it asks for a user name, which the image lacks
        clusterwide=not namespaces,
        namespaces=namespaces,
    )
