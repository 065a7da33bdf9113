"""An event loop on virtual time, and a wall clock that follows it."""

import asyncio
from datetime import UTC, datetime
from unittest import mock

import looptime

from roundhouse.controller import clock

START = datetime(2030, 1, 1, tzinfo=UTC)


def rfc3339(timestamp):
    """Format seconds since the epoch as Kubernetes does, in whole seconds."""
    return f"{datetime.fromtimestamp(timestamp, UTC):%Y-%m-%dT%H:%M:%SZ}"


class VirtualTime:
    """Runs coroutines from a plain test. Their sleeps and timers take no real time.

    Inside the `with` block the operator's wall clock begins at `START` and moves with the loop.
    Tasks make progress only during `run` and `advance`. Leaving the block cancels them.
    """

    def __init__(self):
        self._runner = asyncio.Runner(loop_factory=lambda: looptime.new_event_loop(noop_cycles=0))
        self._patched_clock = mock.patch.object(clock, "timestamp", self.timestamp)
        self._wall_clock_offset = START.timestamp()

    def __enter__(self):
        self.loop = self._runner.get_loop()
        self._patched_clock.start()
        return self

    def __exit__(self, *_):
        try:
            self._runner.close()
        finally:
            self._patched_clock.stop()

    def timestamp(self):
        return self._wall_clock_offset + self.loop.time()

    def run(self, awaitable):
        return self.loop.run_until_complete(awaitable)

    def advance(self, seconds):
        """Let time pass. Every timer that falls due fires."""
        self.run(asyncio.sleep(seconds))

    def jump(self, seconds):
        """Move only the wall clock. No timer fires, so a day costs no more CPU than a second."""
        self._wall_clock_offset += seconds
