"""Kept-alive HTTP/1.1 connections to engines, at protocol level: a chunk can pass without waking a task."""

import asyncio
import socket
import ssl
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple, cast

import httptools

# Long enough for two lost SYNs, which a busy engine's full backlog causes.
CONNECT_SECONDS = 4
# Shorter than engines keep an idle connection (5 s), so that we do not send into one as it closes.
IDLE_SECONDS = 2
_SLICE_BYTES = 256 * 1024
_MOST_UNREAD_BYTES = 64 * 1024
_MOST_HEAD_BYTES = 64 * 1024
# An answer may take hours, so only TCP can tell that a node has vanished: in about a minute.
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}

Sink = Callable[[bytes], bool]
"""Takes a piece of the body, and says whether it wants the next."""


class Origin(NamedTuple):
    host: str
    port: int
    is_secure: bool


class BrokenAnswerError(Exception):
    """The connection ended, or stopped making sense, before the answer had."""


class Connection(asyncio.Protocol):
    """Carries one request at a time. `status` is 0 until the answer's headers are complete."""

    _transport: asyncio.Transport

    def __init__(self, origin: Origin) -> None:
        self.origin = origin
        self.status = 0
        self.headers: dict[bytes, bytes] = {}
        self.is_closed = False
        self.idle_since: float | None = None
        self._unread: list[bytes] = []
        self.on_body = self._unread.append  # the parser's callback, without a frame of ours
        self._parser = httptools.HttpResponseParser(self)
        self._sink: Sink | None = None
        # While it is set, and the body is poured, it is offered each read that begins with a new HTTP chunk.
        self.shortcut: Sink | None = None
        self._is_between_chunks = self._has_chunk_ended = False
        self._sink_error: Exception | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._bodiless_bytes = 0
        self._is_whole = self._is_sent = self._keeps_alive = self._is_full = self._is_paused = False

    @property
    def at_end(self) -> bool:
        """The answer was whole, and all of it has been read."""
        return self._is_whole and not self._unread

    @property
    def is_reusable(self) -> bool:
        return self.at_end and self._is_sent and self._keeps_alive and not self.is_closed

    async def send(self, head: bytes, pieces: Sequence[bytes | memoryview], size: int) -> None:
        """Stops early if the engine answers or hangs up, which `read` then shows."""
        self.status, self.headers, self.idle_since, self._bodiless_bytes = 0, {}, None, 0
        self._is_whole = self._is_sent = self._is_between_chunks = self._has_chunk_ended = False
        self.shortcut = None
        if self._transport.is_closing():
            return
        if size <= _SLICE_BYTES:
            self._transport.write(b"".join([head, *pieces]))
        else:
            self._transport.write(head)
            # Bit by bit, so that no second copy of a large body escapes the budget.
            for piece in pieces:
                for start in range(0, len(piece), _SLICE_BYTES):
                    while self._is_full and not (self.is_closed or self.status):
                        await self._wait()
                    if self._transport.is_closing() or (self.status and self._is_full):
                        return
                    self._transport.write(bytes(piece[start : start + _SLICE_BYTES]))
        self._is_sent = True

    async def read(self) -> bytes:
        """What has arrived of the body, or else what comes next. Empty at its end."""
        while not (self._unread or self._is_whole):
            if self.is_closed:
                raise BrokenAnswerError
            await self._wait()
        return self._take()

    async def pour(self, sink: Sink) -> None:
        """Gives `sink` each piece as it arrives, until it has had enough for now or the body ends."""
        if self._unread and not sink(self._take()):
            return
        self._sink = sink
        try:
            while self._sink is not None and not (self._is_whole or self.is_closed):
                await self._wait()
            if self._sink_error:
                raise self._sink_error
            if self._sink is not None and not self._is_whole:
                raise BrokenAnswerError
        finally:
            self._sink = None

    def close(self) -> None:
        self.is_closed = True
        self._transport.abort()
        self._wake()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        sock = transport.get_extra_info("socket")
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _KEEPALIVE.items():
            if hasattr(socket, option):  # macOS lacks the first
                sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)

    def data_received(self, data: bytes) -> None:
        if (
            self._is_between_chunks
            and self._sink is not None
            and self.shortcut is not None
            and self.shortcut(data)
        ):
            return
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.close()
        # If a chunk was the last thing to end, a line break after it would have begun the next.
        self._is_between_chunks = self._has_chunk_ended and data.endswith(b"\r\n") and not self._is_whole
        unread = self._unread
        if not unread:
            self._bodiless_bytes += len(data)
            if self._bodiless_bytes > _MOST_HEAD_BYTES or self.idle_since:
                self.close()
            return
        self._bodiless_bytes = 0
        if self._sink is None:
            if sum(map(len, unread)) > _MOST_UNREAD_BYTES and not (self._is_paused or self.is_closed):
                self._is_paused = True
                self._transport.pause_reading()
            self._wake()
            return
        piece = b"".join(unread)
        unread.clear()
        try:
            if self._sink(piece):
                return
        except Exception as error:  # it is the waiting task's, and the loop would only log it
            self._sink_error = error
        self._sink = None
        self._wake()

    def connection_lost(self, exc: Exception | None) -> None:
        has_length = b"content-length" in self.headers or b"transfer-encoding" in self.headers
        if self.status and not (exc or has_length or self.is_closed):
            self._is_whole = True  # the close is what ends such a body
        self.is_closed = True
        self._wake()
        del self._parser  # it refers to us, and the cycle would wait for the collector

    def pause_writing(self) -> None:
        self._is_full = True

    def resume_writing(self) -> None:
        self._is_full = False
        self._wake()

    def on_message_begin(self) -> None:
        if self._is_whole:
            raise BrokenAnswerError  # a second answer would reach the next client

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:
            self.status = status
            self._keeps_alive = self._parser.should_keep_alive()
            if not self._is_sent:
                self._wake()

    def on_chunk_header(self) -> None:
        self._has_chunk_ended = False

    def on_chunk_complete(self) -> None:
        self._has_chunk_ended = True

    def on_message_complete(self) -> None:
        if self.status:
            self._is_whole = True
            self._wake()

    def _take(self) -> bytes:
        piece = b"".join(self._unread)
        self._unread.clear()
        if self._is_paused and not self._transport.is_closing():
            self._is_paused = False
            self._transport.resume_reading()
        return piece

    def _wait(self) -> asyncio.Future[None]:
        self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


class Connections:
    """As many as are needed. The one used last is used next, so that the others can expire."""

    def __init__(self) -> None:
        self._idle: defaultdict[Origin, deque[Connection]] = defaultdict(deque)
        self._sweep: asyncio.TimerHandle | None = None

    def idle(self, origin: Origin) -> Connection | None:
        idle = self._idle.get(origin)
        while idle:
            if not (connection := idle.pop()).is_closed:
                return connection
        return None

    async def new(self, origin: Origin) -> Connection:
        """Raises OSError."""
        async with asyncio.timeout(CONNECT_SECONDS):
            _, connection = await asyncio.get_running_loop().create_connection(
                lambda: Connection(origin), origin.host, origin.port, ssl=_tls() if origin.is_secure else None
            )
        return connection

    def give_back(self, connection: Connection) -> None:
        if not connection.is_reusable:
            connection.close()
            return
        connection.idle_since, connection.shortcut = time.monotonic(), None
        self._idle[connection.origin].append(connection)
        self._sweep = self._sweep or asyncio.get_running_loop().call_later(IDLE_SECONDS / 2, self._expire)

    def close(self, idle_for: float = 0) -> None:
        latest = time.monotonic() - idle_for
        for origin, idle in list(self._idle.items()):
            while idle and (idle[0].idle_since or 0) <= latest:
                idle.popleft().close()
            if not idle:
                del self._idle[origin]

    def _expire(self) -> None:
        self.close(IDLE_SECONDS / 2)
        self._sweep = (
            asyncio.get_running_loop().call_later(IDLE_SECONDS / 2, self._expire) if self._idle else None
        )


@cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()
