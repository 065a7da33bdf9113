"""Runs the reconciles that a work queue asks for, a few at a time."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Generic

from roundhouse.controller.metrics import OperatorMetrics
from roundhouse.controller.workqueue import K, WorkQueue
from roundhouse.diagnosis.findings import sanitize_message
from roundhouse.kube.client import ApiError

log = logging.getLogger(__name__)


class Workers(Generic[K]):
    """Starts a reconcile for each key of `queue` while fewer than `limit` are busy.

    `describe` gives a key's name for the log.
    """

    def __init__(
        self, queue: WorkQueue[K], limit: int, describe: Callable[[K], str], metrics: OperatorMetrics
    ) -> None:
        self._queue = queue
        self._limit = limit
        self._describe = describe
        self._metrics = metrics
        self._busy: set[K] = set()
        self._worker_freed = asyncio.Event()

    async def run(self, reconcile: Callable[[K], Awaitable[bool]]) -> None:
        """Reconcile keys until cancelled. A key is retried if `reconcile` raises or returns False."""
        async with asyncio.TaskGroup() as tasks:
            while True:
                while len(self._busy) >= self._limit:
                    self._worker_freed.clear()
                    await self._worker_freed.wait()
                key = await self._queue.take()
                self._busy.add(key)
                tasks.create_task(self._work(key, reconcile))

    @contextmanager
    def reading(self, key: K) -> Iterator[None]:
        """Do not count the key's reconcile as busy while the block waits for reads.

        A read can be slow for one key alone, such as a log on a dead node. A few such keys would otherwise
        take up every worker.
        """
        self._free(key)
        try:
            yield
        finally:
            self._busy.add(key)

    async def _work(self, key: K, reconcile: Callable[[K], Awaitable[bool]]) -> None:
        """Reconcile one key, and record the result in the metrics and in the queue."""
        result = "error"
        try:
            with self._metrics.reconcile_seconds.time():
                result = "success" if await reconcile(key) else "refused"
        except ApiError as error:
            log.warning("%s: %s; trying again", self._describe(key), sanitize_message(str(error)))
        except Exception:  # one endpoint must not stop the others
            log.exception("%s: the pass failed; trying again", self._describe(key))
        finally:
            self._metrics.reconciles.labels(result).inc()
            self._queue.done(key, retry=result != "success")
            self._free(key)

    def _free(self, key: K) -> None:
        self._busy.remove(key)
        self._worker_freed.set()
