"""Drops client connections that never send a request, or that have stopped reading a response."""

import asyncio
import fcntl
import sys
import termios
import time
from contextlib import suppress
from typing import NamedTuple

from aiohttp import web


class _Stall(NamedTuple):
    """A connection has had this many unsent bytes ever since this time."""

    unsent_bytes: int
    since: float


class ConnectionReaper:
    """Aborts stalled connections. It checks all of them at intervals, so that no request needs a timer."""

    def __init__(self, stall_seconds: float) -> None:
        # The connections that have sent at least one request. The request handler adds to this.
        self.connections_with_requests: set[web.RequestHandler] = set()
        self._stall_seconds = stall_seconds
        self._stalls: dict[web.RequestHandler, _Stall] = {}

    async def run(self, server: web.Server) -> None:
        """Watch the server's connections until cancelled."""
        while True:
            await asyncio.sleep(min(self._stall_seconds / 4, 1))
            self._sweep(server.connections, time.monotonic())

    def _sweep(self, connections: list[web.RequestHandler], now: float) -> None:
        """Abort each connection that has been stalled for `stall_seconds`.

        A connection is stalled if it has never sent a request, or if its count of unsent bytes is above zero
        and does not change.
        """
        self.connections_with_requests.intersection_update(connections)
        previous_stalls = self._stalls
        self._stalls = {}
        for connection in connections:
            if not (transport := connection.transport):
                continue
            unsent_bytes = _unsent_bytes(transport)
            if not unsent_bytes and connection in self.connections_with_requests:
                continue
            stall = previous_stalls.get(connection)
            if stall is None or stall.unsent_bytes != unsent_bytes:
                stall = _Stall(unsent_bytes, since=now)
            elif now - stall.since >= self._stall_seconds:
                transport.abort()
            self._stalls[connection] = stall


def _unsent_bytes(transport: asyncio.Transport) -> int:
    """Return how many bytes wait to be sent: those in the transport's buffer plus those in the kernel's.

    Returns 0 if the transport's buffer is empty. The kernel's buffer counts because it is large: a slow
    client may read from it for a long time before the transport's buffer shrinks.
    """
    buffered = transport.get_write_buffer_size()
    if not buffered:
        return 0
    with suppress(OSError, ValueError, AttributeError):  # This fails on macOS, and on a socket just closed.
        in_kernel = fcntl.ioctl(transport.get_extra_info("socket").fileno(), termios.TIOCOUTQ, bytes(4))
        return buffered + int.from_bytes(in_kernel, sys.byteorder)
    return buffered
