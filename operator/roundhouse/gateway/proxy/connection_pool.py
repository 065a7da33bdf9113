"""Opens connections to engines, and keeps idle ones for the next request."""

import asyncio
import ssl
import time
from collections import defaultdict, deque
from functools import cache

from roundhouse.gateway.proxy.http_client import Connection, HttpOrigin

# Long enough for two lost SYNs, which a busy engine's full backlog causes.
CONNECT_TIMEOUT_SECONDS = 4
# Shorter than engines keep an idle connection (5 s), so that no request is sent into one as it closes.
MAX_IDLE_SECONDS = 2


class ConnectionPool:
    """Keeps idle connections for reuse, and sets no limit on the number of connections."""

    def __init__(self) -> None:
        # For each origin, the connection that has been idle longest is first.
        self._idle: defaultdict[HttpOrigin, deque[Connection]] = defaultdict(deque)
        self._sweep_timer: asyncio.TimerHandle | None = None

    def take_idle(self, origin: HttpOrigin) -> Connection | None:
        """Remove and return an idle connection to the origin, or None if the pool has none.

        The most recently used connection is taken, so that the others can expire.
        """
        idle = self._idle.get(origin)
        while idle:
            connection = idle.pop()
            if not connection.is_closed:
                return connection
        return None

    async def connect(self, origin: HttpOrigin) -> Connection:
        """Open a new connection. Raises OSError if that fails or times out."""
        tls = _tls_context() if origin.is_secure else None
        async with asyncio.timeout(CONNECT_TIMEOUT_SECONDS):
            _, connection = await asyncio.get_running_loop().create_connection(
                lambda: Connection(origin), origin.host, origin.port, ssl=tls
            )
        return connection

    def release(self, connection: Connection) -> None:
        """Keep a connection for the next request if it is reusable, or else close it."""
        if not connection.is_reusable:
            connection.close()
            return
        connection.idle_since = time.monotonic()
        connection.fast_path = None
        self._idle[connection.origin].append(connection)
        if self._sweep_timer is None:
            self._schedule_sweep()

    def discard_idle(self, origin: HttpOrigin) -> None:
        """Close the idle connections to one origin."""
        for connection in self._idle.pop(origin, ()):
            connection.close()

    def close(self) -> None:
        """Close every idle connection."""
        self._close_idle(min_idle_seconds=0)

    def _close_idle(self, min_idle_seconds: float) -> None:
        """Close the pooled connections that have been idle for at least `min_idle_seconds`."""
        cutoff = time.monotonic() - min_idle_seconds
        for origin, idle in list(self._idle.items()):
            while idle and (idle[0].idle_since or 0) <= cutoff:
                idle.popleft().close()
            if not idle:
                del self._idle[origin]

    def _schedule_sweep(self) -> None:
        self._sweep_timer = asyncio.get_running_loop().call_later(MAX_IDLE_SECONDS / 2, self._sweep)

    def _sweep(self) -> None:
        """Close the connections that would have been idle for too long by the next sweep."""
        self._close_idle(min_idle_seconds=MAX_IDLE_SECONDS / 2)
        self._sweep_timer = None
        if self._idle:
            self._schedule_sweep()


@cache
def _tls_context() -> ssl.SSLContext:
    return ssl.create_default_context()
