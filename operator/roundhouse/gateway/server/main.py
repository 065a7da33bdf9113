"""The gateway as a process: its event loop, signals and source of models."""

import asyncio
import ctypes
import gc
import platform
import resource
import signal
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import uvloop

from roundhouse.gateway.discovery.source import Directory
from roundhouse.gateway.server.app import Options, serve

# Long enough for kube-proxy and ingress controllers to drop a terminating pod.
CLUSTER_LINGER_SECONDS = 5
_OPEN_FILES = 2**20
_OBJECTS_PER_COLLECTION = 10_000
_MALLOC_OPTIONS = {-3: 2**19, -1: 2**24}  # M_MMAP_THRESHOLD and M_TRIM_THRESHOLD


def run_with_routes(directory: Directory, options: Options) -> None:
    uvloop.run(_serve_until_signalled(directory, options))


def run_in_cluster(namespace: str, watched: Sequence[str], options: Options) -> None:
    # Imported here: the Kubernetes client takes a while to load, and --routes has no use for it.
    from roundhouse.gateway.discovery.kubernetes import ClusterDirectory
    from roundhouse.kube.client import Client

    async def main() -> None:
        client = await Client.connect()
        try:
            directory = ClusterDirectory(client, watched, namespace, reads_keys=options.policy.keys_required)
            # In one group, so that a watcher that dies ends the process instead of freezing the table.
            async with asyncio.TaskGroup() as tasks:
                watching = tasks.create_task(directory.run())
                await _serve_until_signalled(
                    directory, replace(options, linger_seconds=CLUSTER_LINGER_SECONDS)
                )
                watching.cancel()
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        finally:
            await client.close()

    uvloop.run(main())


async def _serve_until_signalled(directory: Directory, options: Options) -> None:
    """The first signal drains; a second one stops at once."""
    _raise_open_file_limit()
    _tune_memory()
    stopping = asyncio.Event()
    with suppress(TimeoutError):
        async with asyncio.timeout(None) as patience:

            def on_signal() -> None:
                if not stopping.is_set():
                    stopping.set()
                elif not patience.expired():
                    patience.reschedule(0)

            loop = asyncio.get_running_loop()
            for number in (signal.SIGTERM, signal.SIGINT):
                loop.add_signal_handler(number, on_signal)
            async with serve(directory, options):
                await stopping.wait()


def _raise_open_file_limit() -> None:
    """Each stream takes two descriptors, and the usual soft limit is 1024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else hard
    with suppress(ValueError, OSError):  # macOS has a lower ceiling than it reports
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def _tune_memory() -> None:
    gc.freeze()  # or each full collection walks through every module
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    if platform.libc_ver()[0] == "glibc":
        # Left to itself it grows large bodies in its heap, and keeps the gaps between them.
        for option, value in _MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, value)
