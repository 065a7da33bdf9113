"""Runs `roundhouse` with aiohttp's client in place of the gateway's own HTTP client for engines.

Only `upstream.send` is replaced, through which every request to an engine goes. The replacement leaves out
what the benchmark does not need, such as retrying on a stale connection. That favours aiohttp a little.
"""

from collections.abc import Callable
from functools import cache
from typing import NoReturn, cast
from unittest.mock import patch

import aiohttp
from yarl import URL

from roundhouse.cli.main import main
from roundhouse.gateway.balancing.attempt import Attempt
from roundhouse.gateway.context import REQUEST_ID_HEADER
from roundhouse.gateway.proxy import upstream
from roundhouse.gateway.proxy.connection_pool import MAX_IDLE_SECONDS, ConnectionPool
from roundhouse.gateway.proxy.http_client import BodySink, CloseCause, Connection
from roundhouse.gateway.proxy.upstream import UpstreamResponse
from roundhouse.gateway.proxy.upstream_request import UpstreamRequest

_parse_url = cache(URL)


class _AiohttpConnection:
    """Gives an aiohttp response the parts of `Connection` that the gateway uses to relay a response."""

    # aiohttp has a pool of its own, so the gateway's pool must only call `close`.
    is_reusable = False
    has_new_bytes = True
    close_cause: CloseCause | None = None
    fast_path: Callable[[bytes], bool] | None = None

    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response = response
        self.status = response.status
        self.headers = {name.lower(): value for name, value in response.raw_headers}
        self.read = response.content.readany

    @property
    def body_length(self) -> int | None:
        return self._response.content_length

    @property
    def is_fully_read(self) -> bool:
        return self._response.content.at_eof()

    async def pipe_body(self, sink: BodySink) -> None:
        """Give each piece of the body to the fast path or else to `sink`, until `sink` returns False."""
        read = self.read
        while piece := await read():
            self.has_new_bytes = True
            # Skipping the event parser does not depend on the client, so aiohttp gets the fast path too.
            # The piece needs its chunk framing for the gateway's client in either case.
            if self.fast_path and self.fast_path(b"%x\r\n%b\r\n" % (len(piece), piece)):
                continue
            if not sink(piece):
                return

    def close(self, cause: CloseCause | None = None) -> None:
        """Return the connection to aiohttp's pool, which closes it if the response is incomplete."""
        self.close_cause = cause
        self.fast_path = None
        self._response.release()


@cache
def _session() -> aiohttp.ClientSession:
    """Return the one session for all engines. It has no timeouts, so a request starts no timer."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=MAX_IDLE_SECONDS),
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(),
    )


async def _send(
    _pool: ConnectionPool, request: UpstreamRequest, request_id: str, attempt: Attempt
) -> UpstreamResponse:
    """Send the request with aiohttp, and return the response once its body has begun."""
    headers = {
        "Accept-Encoding": "identity",
        "Content-Type": "application/json",
        **request.headers,
        REQUEST_ID_HEADER: request_id,
    }
    response = await _session().request(
        request.method,
        _parse_url(request.url),
        headers=headers,
        data=b"".join(request.body_pieces),
        allow_redirects=False,
    )
    connection = attempt.connection = cast(Connection, _AiohttpConnection(response))
    return UpstreamResponse(connection, await connection.read())


def _refuse_own_client(*_: object) -> NoReturn:
    """Fail a request that bypassed `_send`. The benchmark would otherwise compare a client with itself."""
    raise RuntimeError("the gateway used its own HTTP client instead of aiohttp's")


if __name__ == "__main__":
    with patch.object(upstream, "send", _send), patch.object(Connection, "__init__", _refuse_own_client):
        main()
