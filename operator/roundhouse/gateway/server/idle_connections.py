"""Drop connections that send no request, or have stopped reading."""

import asyncio
import fcntl
import sys
import termios
import time
from contextlib import suppress

from aiohttp import web

# Longer than load balancers keep an idle connection (Google's: 600 s), or they would send into a closing one.
KEEP_ALIVE_SECONDS = 620
MOST_HEADERS = 128
LONGEST_HEADER_BYTES = 8190
# Each uploading connection buffers a few times this, outside the budget.
READ_BYTES = 64 * 1024


class Clients:
    """Looks at all connections now and then, which costs a request nothing but a note."""

    def __init__(self, stall_seconds: float) -> None:
        self.have_asked: set[web.RequestHandler] = set()
        self._stall_seconds = stall_seconds
        # The unsent bytes of each connection that may be stalled, and since when there have been so many.
        self._suspects: dict[web.RequestHandler, tuple[int, float]] = {}

    async def watch(self, server: web.Server) -> None:
        while True:
            await asyncio.sleep(min(self._stall_seconds / 4, 1))
            self._sweep(server.connections, time.monotonic())

    def _sweep(self, connections: list[web.RequestHandler], now: float) -> None:
        self.have_asked.intersection_update(connections)
        before, self._suspects = self._suspects, {}
        for connection in connections:
            if not (transport := connection.transport):
                continue
            unsent = _unsent_bytes(transport)
            if unsent or connection not in self.have_asked:
                known, since = before.get(connection, (None, now))
                self._suspects[connection] = unsent, since if known == unsent else now
                if known == unsent and now - since >= self._stall_seconds:
                    transport.abort()


def _unsent_bytes(transport: asyncio.Transport) -> int:
    """With the kernel's: a slow reader moves only those, for a long time."""
    if not (own := transport.get_write_buffer_size()):
        return 0
    with suppress(OSError, ValueError, AttributeError):  # on macOS, or it has just closed
        answer = fcntl.ioctl(transport.get_extra_info("socket").fileno(), termios.TIOCOUTQ, bytes(4))
        return own + int.from_bytes(answer, sys.byteorder)
    return own
