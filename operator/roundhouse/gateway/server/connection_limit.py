"""Limits the number of client connections, because each takes memory that no other budget covers."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, cast

from aiohttp import web

from roundhouse.gateway.errors import GatewayError
from roundhouse.gateway.protocols.dialects import OPENAI

# How long a refused connection stays open. Closing it while its client still sends would reset it, and the
# client would never read the refusal.
_LINGER_SECONDS = 2
# From this part of the limit on, idle connections are closed to make room.
_CROWDED_FRACTION = 0.9


class LimitedServer(web.Server):
    """An HTTP server that responds with 503 on each connection beyond `max_connections`.

    `on_refusal` is called for each such connection. The `options` are those of aiohttp's server.
    """

    def __init__(
        self,
        handler: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]],
        max_connections: int,
        on_refusal: Callable[[], None],
        **options: Any,
    ) -> None:
        super().__init__(handler, **options)
        self._max_connections = max_connections
        self._on_refusal = on_refusal
        self._refusal = _refusal_response(max_connections)
        self._connection_count = 0

    @property
    def is_crowded(self) -> bool:
        """Whether the number of connections is close to the limit."""
        return self._connection_count >= self._max_connections * _CROWDED_FRACTION

    def __call__(self) -> web.RequestHandler:
        """Return the protocol for a new connection. The event loop calls this."""
        if self._connection_count < self._max_connections:
            return super().__call__()
        self._on_refusal()
        return cast(web.RequestHandler, _RefusedConnection(self._refusal))  # The loop takes any protocol.

    def connection_made(self, handler: web.RequestHandler, transport: asyncio.Transport) -> None:
        self._connection_count += 1
        super().connection_made(handler, transport)

    def connection_lost(self, handler: web.RequestHandler, exc: BaseException | None = None) -> None:
        self._connection_count -= 1
        super().connection_lost(handler, exc)


class _RefusedConnection(asyncio.Protocol):
    """Sends the refusal when a request begins, and discards all that the client sends."""

    _transport: asyncio.Transport
    _timer: asyncio.TimerHandle

    def __init__(self, refusal: bytes) -> None:
        self._unsent_refusal = refusal

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._timer = asyncio.get_running_loop().call_later(_LINGER_SECONDS, self._transport.abort)

    def data_received(self, data: bytes) -> None:
        if self._unsent_refusal:
            self._transport.write(self._unsent_refusal)
            self._unsent_refusal = b""

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()


def _refusal_response(max_connections: int) -> bytes:
    """Return the HTTP response for a refused connection. It is in OpenAI's format, as no request is read."""
    message = f"This gateway is at its limit of {max_connections} connections. Try again shortly."
    body = OPENAI.error_body(GatewayError(503, "too_many_connections", message))
    return (
        b"HTTP/1.1 503 Service Unavailable\r\nContent-Type: application/json\r\nRetry-After: 1\r\n"
        b"Connection: close\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
    )
