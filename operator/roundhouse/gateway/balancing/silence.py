"""Finds the backends that have stopped answering, as a frozen engine or a dead node does.

A long prefill or a long unstreamed answer sends nothing either, so time alone proves nothing. A backend is
*silent* only if it has sent no byte for any request, and does not respond to a health check either.
"""

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any, Protocol

from roundhouse.gateway.balancing.attempt import Attempt
from roundhouse.gateway.discovery.table import Backend

# Time is counted in sweeps and not read from the clock. Otherwise a gateway that was itself paused would take
# its own pause for the silence of every backend.
SWEEP_SECONDS = 0.25
# After so long without a byte, a backend gets a health check,
CHECK_AFTER_SECONDS = 2
# is silent, so that the requests that it has not begun to answer may move,
SILENT_AFTER_SECONDS = 9
# and loses the responses that it has begun.
CUT_AFTER_SECONDS = 45


class SilenceListener(Protocol):
    """What the detector needs from the dispatcher."""

    def is_routed_to(self, endpoint_name: str, backend: Backend) -> bool:
        """Return whether the backend is still one of the endpoint's."""

    def can_move(self, attempt: Attempt) -> bool:
        """Return whether the request would be served elsewhere if it were taken off its backend."""

    def set_silent(self, endpoint_name: str, backend: Backend, *, is_silent: bool) -> None:
        """Record that a backend has fallen silent, or is silent no longer."""


@dataclass(slots=True)
class _Watch:
    """What is known of a backend that has requests or is silent."""

    endpoint_name: str
    backend: Backend
    attempts: list[Attempt] = field(default_factory=list)
    # Whether the backend has sent anything since the last sweep.
    was_heard: bool = False
    quiet_seconds: float = 0
    is_silent: bool = False
    check: asyncio.Task[bool] | None = None


class SilenceDetector:
    """Looks at all attempts at intervals, so that no request needs a timer and no chunk needs the time.

    `responds` runs one health check, and returns whether the backend responded at all.
    """

    def __init__(
        self, listener: SilenceListener, responds: Callable[[Backend], Coroutine[Any, Any, bool]]
    ) -> None:
        self.attempts: set[Attempt] = set()
        self._listener = listener
        self._responds = responds
        self._watches: dict[str, _Watch] = {}

    def finish(self, attempt: Attempt) -> None:
        """Remove an attempt that has ended from `attempts`."""
        self.attempts.remove(attempt)
        # No sweep sees the bytes of a response that arrives whole, but they are a sign of life too.
        if (
            attempt.has_begun
            and (not attempt.quiet_seconds or (attempt.connection and attempt.connection.has_new_bytes))
            and (watch := self._watches.get(attempt.backend.id))
        ):
            watch.was_heard = True

    async def run(self) -> None:
        """Watch the backends until cancelled."""
        async with asyncio.TaskGroup() as checks:
            while True:
                await asyncio.sleep(SWEEP_SECONDS)
                self._look_at_attempts()
                for watch in list(self._watches.values()):
                    self._update(watch, checks)

    def _look_at_attempts(self) -> None:
        """Enter each attempt in its backend's watch, and note whether anything has arrived for it."""
        for attempt in self.attempts:
            watch = self._watches.get(attempt.backend.id)
            if watch is None:
                watch = _Watch(attempt.endpoint.full_name, attempt.backend)
                self._watches[attempt.backend.id] = watch
            watch.attempts.append(attempt)
            connection = attempt.connection
            if connection and connection.has_new_bytes:
                connection.has_new_bytes = False
                attempt.quiet_seconds = 0
                watch.was_heard = True
            else:
                attempt.quiet_seconds += SWEEP_SECONDS

    def _update(self, watch: _Watch, checks: asyncio.TaskGroup) -> None:
        """Advance one backend's watch by one sweep, and act on what it shows."""
        attempts, watch.attempts = watch.attempts, []
        if watch.check and watch.check.done():
            watch.was_heard |= watch.check.result()
            watch.check = None
        watch.quiet_seconds = 0 if watch.was_heard else watch.quiet_seconds + SWEEP_SECONDS
        watch.was_heard = False

        is_suspected = watch.quiet_seconds >= CHECK_AFTER_SECONDS
        if not (
            attempts or (is_suspected and self._listener.is_routed_to(watch.endpoint_name, watch.backend))
        ):
            self._forget(watch)
            return
        if is_suspected and watch.check is None:
            watch.check = checks.create_task(self._responds(watch.backend))
        self._set_silent(watch, is_silent=watch.quiet_seconds >= SILENT_AFTER_SECONDS)
        if watch.is_silent:
            for attempt in attempts:
                if self._should_cut(attempt, watch):
                    attempt.cut()

    def _should_cut(self, attempt: Attempt, watch: _Watch) -> bool:
        """Decide whether to take a request off a silent backend.

        A request with nowhere to go stays, because the backend may still come back and answer it.
        """
        if attempt.has_begun:
            return watch.quiet_seconds >= CUT_AFTER_SECONDS
        return self._listener.can_move(attempt)

    def _set_silent(self, watch: _Watch, *, is_silent: bool) -> None:
        if is_silent != watch.is_silent:
            watch.is_silent = is_silent
            self._listener.set_silent(watch.endpoint_name, watch.backend, is_silent=is_silent)

    def _forget(self, watch: _Watch) -> None:
        del self._watches[watch.backend.id]
        if watch.check:
            watch.check.cancel()
        self._set_silent(watch, is_silent=False)
