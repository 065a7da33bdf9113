"""Writes the usual small response straight to the client's socket.

aiohttp's own responses cover every case, and take about a sixth of the gateway's time for a small request.
"""

import asyncio
import time
from email.utils import formatdate
from functools import lru_cache

from aiohttp import HttpVersion11, web

_MAX_BODY_BYTES = 64 * 1024


class _SentResponse(web.StreamResponse):
    """Tells aiohttp that a 200 response has been sent, and that its connection stays open."""

    prepared = True
    keep_alive = True

    async def prepare(self, request: web.BaseRequest) -> None:
        pass

    async def write_eof(self, data: bytes = b"") -> None:
        pass


_SENT = _SentResponse()


def send_directly(
    request: web.BaseRequest, headers: dict[str, str], body: bytes
) -> web.StreamResponse | None:
    """Send a whole 200 response, and return what the handler must return to aiohttp.

    Returns None and sends nothing unless this is a small response to a POST on a kept-alive HTTP/1.1
    connection, whose client keeps up with reading.
    """
    protocol = request.protocol
    is_usual = request.method == "POST" and request.version == HttpVersion11 and request.keep_alive
    if not is_usual or len(body) > _MAX_BODY_BYTES or protocol.writing_paused:
        return None
    if not "".join(headers.values()).isprintable():  # A line break must never get into the head.
        return None
    header_lines = "\r\n".join(map(": ".join, headers.items()))
    date = _http_date(int(time.time()))
    head = f"HTTP/1.1 200 OK\r\n{header_lines}\r\nContent-Length: {len(body)}\r\nDate: {date}\r\n\r\n"
    # The write waits a turn for the reason given in `Connection.send`. It still precedes all that aiohttp
    # does on this connection, because aiohttp learns of the handler's end through a later callback.
    asyncio.get_running_loop().call_soon(_write, protocol.transport, head.encode() + body)
    return _SENT


def _write(transport: asyncio.Transport | None, data: bytes) -> None:
    if transport and not transport.is_closing():
        transport.write(data)


@lru_cache(maxsize=1)
def _http_date(seconds: int) -> str:
    return formatdate(seconds, usegmt=True)
