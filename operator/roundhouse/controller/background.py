"""Runs the leader's slow work beside its reconciles."""

import asyncio
import logging
from collections.abc import Coroutine
from typing import Any

log = logging.getLogger(__name__)


class BackgroundTasks:
    """Tasks that no reconcile waits for. They all end when `run` is cancelled, as when the Lease is lost."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()
        self._failures: asyncio.Queue[BaseException] = asyncio.Queue()

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run `work` as a task. An exception that ends it is logged, and stops nothing else."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._ended)
        return task

    def start_essential(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run `work` as a task that nothing would start again. An exception that ends it ends `run` too."""
        task = self.start(work)
        task.add_done_callback(self._escalate_failure)
        return task

    async def run(self) -> None:
        """Wait until cancelled, or raise the error of an essential task. Then cancel and await every task."""
        try:
            raise await self._failures.get()
        finally:
            while self._tasks:
                for task in self._tasks:
                    task.cancel()
                await asyncio.wait(self._tasks)

    def _escalate_failure(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            self._failures.put_nowait(error)

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("a background task failed", exc_info=error)
