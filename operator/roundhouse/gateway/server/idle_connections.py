"""Drops the client connections that have stalled, and the idle ones when the connection limit is near."""

import asyncio
import fcntl
import sys
import termios
import time
from contextlib import suppress
from typing import NamedTuple

from aiohttp import web

from roundhouse.gateway.in_flight import InFlight
from roundhouse.gateway.server.connection_limit import LimitedServer


class _Stall(NamedTuple):
    """A connection has had this many unsent bytes ever since this time."""

    unsent_bytes: int
    since: float


class ConnectionReaper:
    """Aborts stalled connections. It checks all of them at intervals, so that no request needs a timer."""

    def __init__(self, stall_seconds: float, in_flight: InFlight) -> None:
        # The connections that have carried a request since the last sweep. The request handler adds to this.
        self.recently_used: set[web.RequestHandler] = set()
        self._ever_used: set[web.RequestHandler] = set()
        self._in_flight = in_flight
        self._stall_seconds = stall_seconds
        self._stalls: dict[web.RequestHandler, _Stall] = {}

    async def run(self, server: LimitedServer) -> None:
        """Watch the server's connections until cancelled."""
        while True:
            await asyncio.sleep(min(self._stall_seconds / 4, 1))
            connections = server.connections
            self._ever_used |= self.recently_used
            self._ever_used.intersection_update(connections)
            self._abort_stalled(connections, time.monotonic())
            if server.is_crowded:
                self._close_idle()
            # A request that ends just before the next sweep may not have had its response written yet.
            busy = {request.connection for request in self._in_flight.open_requests}
            self.recently_used = {connection for connection in connections if connection in busy}

    def _close_idle(self) -> None:
        """Close the kept-alive connections that have had no request since the last sweep."""
        for connection in self._ever_used - self.recently_used:
            if connection.transport and not connection.transport.get_write_buffer_size():
                connection.force_close()

    def _abort_stalled(self, connections: list[web.RequestHandler], now: float) -> None:
        """Abort each connection that has been stalled for `stall_seconds`.

        A connection is stalled if it has never sent a request, or if its count of unsent bytes is above zero
        and does not change.
        """
        previous_stalls = self._stalls
        self._stalls = {}
        for connection in connections:
            if not (transport := connection.transport):
                continue
            unsent_bytes = _unsent_bytes(transport)
            if not unsent_bytes and connection in self._ever_used:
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
