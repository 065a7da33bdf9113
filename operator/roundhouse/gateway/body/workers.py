"""Runs a function over a large body in a worker process, so that the event loop goes on serving.

A thread alone would not do, because one call of msgspec or `re` holds the GIL until it returns. Each worker
has a thread in the gateway that only writes to it and reads from it, which releases the GIL. The standard
library's process pool copies its arguments while it holds the GIL, and so it is not used.
"""

import asyncio
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar, TypeVarTuple

from roundhouse.gateway.errors import GatewayError, retry_later_error

_Arguments = TypeVarTuple("_Arguments")
_Result = TypeVar("_Result")

# With two workers, one body does not make the other large bodies wait.
_threads = ThreadPoolExecutor(max_workers=2, thread_name_prefix="body-worker")


class _Worker(threading.local):
    """The calling thread's worker process. It starts at the first call, and ends when the gateway does."""

    _process: subprocess.Popen[bytes] | None = None

    def call(self, function: Callable[..., _Result], arguments: tuple[object, ...]) -> _Result:
        """Return the function's result or raise its error. Raises a 503 if the process fails."""
        try:
            process = self._running_process()
            assert process.stdin
            assert process.stdout
            # pickle passes large bytes between the pipe and their own memory, without a copy.
            pickle.dump((function, arguments), process.stdin, pickle.HIGHEST_PROTOCOL)
            process.stdin.flush()
            result: _Result | GatewayError = pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            self._stop()
            message = "The gateway's process for large bodies has failed. It may have run out of memory."
            raise retry_later_error(503, "worker_failed", message, seconds=1) from None
        if isinstance(result, GatewayError):
            try:
                raise result
            finally:
                del result  # Otherwise the error and this frame would keep each other, and the body, alive.
        return result

    def _running_process(self) -> subprocess.Popen[bytes]:
        """Return the worker process, after starting it if it does not run."""
        if self._process is None or self._process.poll() is not None:
            self._stop()
            # In its own session, the worker outlasts a Ctrl-C, after which the gateway still drains.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "roundhouse.gateway.body.worker_main"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                start_new_session=True,
            )
        return self._process

    def _stop(self) -> None:
        """End the worker process if there is one, and close its pipes."""
        process, self._process = self._process, None
        if process:
            with suppress(OSError), process:
                process.kill()


_worker = _Worker()


async def run_in_worker(function: Callable[[*_Arguments], _Result], *arguments: *_Arguments) -> _Result:
    """Call a pure function in a worker process. Return its result, or raise its GatewayError.

    The function, its arguments and its result are pickled. They may hold large `bytes`, but any other large
    value would hold the GIL while it is converted.
    """
    return await asyncio.get_running_loop().run_in_executor(_threads, _worker.call, function, arguments)
