"""A small HTTP/1.1 client with a connection pool, for requests to engines.

It is an `asyncio.Protocol`, so a streamed chunk can go from the engine's socket to the client's in one
callback, without waking a task.
"""

import asyncio
import os
import socket
import ssl
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from enum import Enum, auto
from functools import cache
from typing import NamedTuple, cast

import httptools

# Long enough for two lost SYNs, which a busy engine's full backlog causes.
CONNECT_TIMEOUT_SECONDS = 4
# Shorter than engines keep an idle connection (5 s), so that no request is sent into one as it closes.
MAX_IDLE_SECONDS = 2
_WRITE_SLICE_BYTES = 256 * 1024
_MAX_UNREAD_BYTES = 64 * 1024
# The most that may arrive without a byte of body, as endless headers would.
_MAX_HEAD_BYTES = 64 * 1024
# A response may take hours, so only TCP keep-alive can tell that a node has vanished: in about a minute.
_TCP_KEEPALIVE_OPTIONS = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}

BodySink = Callable[[bytes], bool]
"""Takes a piece of a response's body, and returns whether it wants the next piece."""


class HttpOrigin(NamedTuple):
    host: str
    port: int
    is_secure: bool


class BrokenResponseError(Exception):
    """The connection ended, or stopped being valid HTTP, before the response was complete."""


class _SocketState(Enum):
    KEEP_ALIVE = auto()
    LAST_RESPONSE = auto()  # The engine has said that it closes the connection after this response.
    CLOSED = auto()


class _RequestState(Enum):
    SENDING = auto()  # A request stays so if the engine responds or hangs up before it has read the body.
    SENT = auto()


class _ResponseState(Enum):
    AWAITING_HEADERS = auto()
    RECEIVING_BODY = auto()
    COMPLETE = auto()  # All of it has arrived. Some may still be unread.


class _ChunkState(Enum):
    """Where the bytes so far end, in a body with chunked encoding."""

    INSIDE_CHUNK = auto()  # Also before the first chunk, and in a body that is not chunked.
    AFTER_CHUNK = auto()  # A chunk has ended, but a part of the next one's size line may have followed.
    AT_BOUNDARY = auto()  # The next read begins with a new chunk.


# Looking a member up on its Enum is slow in Python 3.11, and these are used for every chunk or request.
_KEEP_ALIVE, _LAST_RESPONSE, _CLOSED = _SocketState
_SENDING, _SENT = _RequestState
_AWAITING_HEADERS, _RECEIVING_BODY, _COMPLETE = _ResponseState
_INSIDE_CHUNK, _AFTER_CHUNK, _AT_BOUNDARY = _ChunkState


class Connection(asyncio.Protocol):
    """One connection to an engine, which carries one request at a time.

    Call `send`, and then get the body with `read` or `pipe_body`. The methods named `on_*` are the
    callbacks of the httptools parser.
    """

    _transport: asyncio.Transport

    def __init__(self, origin: HttpOrigin) -> None:
        self.origin = origin
        # The current response's status, which is 0 until its headers are complete.
        self.status = 0
        # The names are in lower case.
        self.headers: dict[bytes, bytes] = {}
        # Set while the connection is in the pool.
        self.idle_since: float | None = None
        # During `pipe_body`, this is offered each read that begins with a new HTTP chunk. If it returns
        # True, it has dealt with the read, and the parser never sees those bytes.
        self.fast_path: Callable[[bytes], bool] | None = None

        self._socket_state = _KEEP_ALIVE
        self._request_state = _SENDING
        self._response_state = _AWAITING_HEADERS
        self._chunk_state = _INSIDE_CHUNK
        # Flow control, in each direction.
        self._is_writing_paused = False
        self._is_reading_paused = False

        self._unread: list[bytes] = []
        self._bytes_without_body = 0
        self.on_body = self._unread.append  # As the parser's callback, this costs no Python frame.
        self._parser = httptools.HttpResponseParser(self)
        self._sink: BodySink | None = None
        self._sink_error: Exception | None = None
        self._wakeup: asyncio.Future[None] | None = None

    @property
    def is_closed(self) -> bool:
        return self._socket_state is _CLOSED

    @property
    def is_fully_read(self) -> bool:
        """Whether the response is complete, and all of its body has been read."""
        return self._response_state is _COMPLETE and not self._unread

    @property
    def is_reusable(self) -> bool:
        """Whether the connection can carry another request."""
        return self.is_fully_read and self._request_state is _SENT and self._socket_state is _KEEP_ALIVE

    async def send(self, head: bytes, body_pieces: Sequence[bytes | memoryview], body_bytes: int) -> None:
        """Send a request. `head` is its request line and headers, and `body_bytes` is the body's total size.

        Sending stops early, without an error, if the engine responds or hangs up. `read` then shows which.
        """
        self._reset_for_request()
        if self._transport.is_closing():
            return
        if body_bytes <= _WRITE_SLICE_BYTES:
            self._transport.write(b"".join([head, *body_pieces]))
            self._request_state = _SENT
            return

        # A large body goes in slices, so that the write buffer holds no second copy outside the budget.
        self._transport.write(head)
        for piece in body_pieces:
            for start in range(0, len(piece), _WRITE_SLICE_BYTES):
                if not await self._wait_until_writable():
                    return
                self._transport.write(bytes(piece[start : start + _WRITE_SLICE_BYTES]))
        self._request_state = _SENT

    async def read(self) -> bytes:
        """Return the unread part of the response's body, waiting for some if there is none.

        Returns b"" at the end of the body. Raises BrokenResponseError if the connection closes before that.
        """
        while not self._unread and self._response_state is not _COMPLETE:
            if self._socket_state is _CLOSED:
                raise BrokenResponseError
            await self._next_event()
        return self._take_unread()

    async def pipe_body(self, sink: BodySink) -> None:
        """Give `sink` each piece of the body as it arrives, until the body ends or the sink returns False.

        Raises what the sink raises, and BrokenResponseError if the body breaks off.
        """
        if self._unread and not sink(self._take_unread()):
            return
        self._sink = sink
        try:
            # `data_received` calls the sink, and unsets it when the sink returns False or raises.
            while self._sink is not None and self._response_state is not _COMPLETE:
                if self._socket_state is _CLOSED:
                    raise BrokenResponseError
                await self._next_event()
            if self._sink_error:
                raise self._sink_error
        finally:
            self._sink = None

    def close(self) -> None:
        """Drop the connection at once, which makes an engine stop working on the request."""
        self._socket_state = _CLOSED
        self._transport.abort()
        self._wake()

    # The callbacks of asyncio.Protocol

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        """Keep the transport, and turn on TCP keepalive so that a vanished engine is noticed."""
        self._transport = cast(asyncio.Transport, transport)
        sock = transport.get_extra_info("socket")
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _TCP_KEEPALIVE_OPTIONS.items():
            if hasattr(socket, option):  # macOS lacks TCP_KEEPIDLE.
                sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)

    def data_received(self, data: bytes) -> None:
        """Parse bytes from the engine. Pass the body to the sink of `pipe_body`, or keep it for `read`.

        Bytes that begin a new HTTP chunk are first offered to `fast_path`, which may forward them unparsed.
        This runs for every token of every stream, so it calls as few functions as it can.
        """
        if (
            self._chunk_state is _AT_BOUNDARY
            and self._sink is not None
            and self.fast_path is not None
            and self.fast_path(data)
        ):
            return
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.close()
        if self._chunk_state is not _INSIDE_CHUNK:
            # A final CRLF must be the end of the last chunk. Had it ended the next chunk's size line,
            # the parser would have set the state to _INSIDE_CHUNK.
            is_at_boundary = data.endswith(b"\r\n") and self._response_state is not _COMPLETE
            self._chunk_state = _AT_BOUNDARY if is_at_boundary else _AFTER_CHUNK

        unread = self._unread
        if not unread:
            self._count_bytes_without_body(len(data))
            return
        self._bytes_without_body = 0
        if self._sink is None:
            self._keep_for_reader()
            return
        piece = b"".join(unread)
        unread.clear()
        try:
            if self._sink(piece):
                return
        except Exception as error:  # `pipe_body` raises it. The event loop would only log it.
            self._sink_error = error
        self._sink = None
        self._wake()

    def connection_lost(self, exc: Exception | None) -> None:
        """Mark the connection as closed, and wake the task that waits on it."""
        if exc and self._response_state is _AWAITING_HEADERS and not self.origin.is_secure:
            self._read_early_response()
        is_clean_close_by_engine = exc is None and self._socket_state is not _CLOSED
        has_framing = b"content-length" in self.headers or b"transfer-encoding" in self.headers
        if self._response_state is _RECEIVING_BODY and is_clean_close_by_engine and not has_framing:
            self._response_state = _COMPLETE  # The close is what ends a body without a length.
        self._socket_state = _CLOSED
        self._wake()
        del self._parser  # The parser refers to this object, and the cycle would wait for the collector.

    def pause_writing(self) -> None:
        self._is_writing_paused = True

    def resume_writing(self) -> None:
        self._is_writing_paused = False
        self._wake()

    # The callbacks of the parser

    def on_message_begin(self) -> None:
        """Refuse a response that follows the complete response to the current request."""
        if self._response_state is _COMPLETE:
            raise BrokenResponseError  # A second response to one request would reach the next client.

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        """Record the response's status, and whether the engine will keep the connection open."""
        status = self._parser.get_status_code()
        if status < 200:
            return  # An interim response. The real one follows.
        self.status = status
        self._response_state = _RECEIVING_BODY
        if self._socket_state is _KEEP_ALIVE and not self._parser.should_keep_alive():
            self._socket_state = _LAST_RESPONSE
        if self._request_state is _SENDING:
            self._wake()

    def on_chunk_header(self) -> None:
        self._chunk_state = _INSIDE_CHUNK

    def on_chunk_complete(self) -> None:
        self._chunk_state = _AFTER_CHUNK

    def on_message_complete(self) -> None:
        """Mark the response as complete, and wake the task that waits for it."""
        if self._response_state is _RECEIVING_BODY:  # and not the end of an interim response
            self._response_state = _COMPLETE
            self._wake()

    # Helpers

    def _reset_for_request(self) -> None:
        self.status = 0
        self.headers = {}
        self.idle_since = None
        self.fast_path = None
        self._request_state = _SENDING
        self._response_state = _AWAITING_HEADERS
        self._chunk_state = _INSIDE_CHUNK
        self._bytes_without_body = 0

    async def _wait_until_writable(self) -> bool:
        """Wait for room in the write buffer. Return False if the rest of the request should not be sent.

        That is so if the connection is closing, or if the engine has responded and stopped reading.
        """
        while self._is_writing_paused:
            if self._socket_state is _CLOSED or self._response_state is not _AWAITING_HEADERS:
                return False
            await self._next_event()
        return not self._transport.is_closing()

    def _read_early_response(self) -> None:
        """Parse what the socket still holds after an error, before the event loop closes the socket.

        A server that refuses a large request unread resets the connection. The next write then fails, and the
        event loop would discard the refusal that arrived before the reset.
        """
        with suppress(OSError):
            if data := os.read(self._transport.get_extra_info("socket").fileno(), _MAX_UNREAD_BYTES):
                self.data_received(data)

    def _count_bytes_without_body(self, count: int) -> None:
        """Count received bytes that held no part of a body, such as headers.

        The connection is closed if there are too many in a row, or if they come while it is idle in the pool.
        """
        self._bytes_without_body += count
        if self._bytes_without_body > _MAX_HEAD_BYTES or self.idle_since:
            self.close()

    def _keep_for_reader(self) -> None:
        """Wake the task in `read`, and stop reading from the socket while too much of the body is unread."""
        is_backed_up = sum(map(len, self._unread)) > _MAX_UNREAD_BYTES
        if is_backed_up and not self._is_reading_paused and self._socket_state is not _CLOSED:
            self._is_reading_paused = True
            self._transport.pause_reading()
        self._wake()

    def _take_unread(self) -> bytes:
        """Return and clear the unread part of the body, and resume reading if that was paused."""
        piece = b"".join(self._unread)
        self._unread.clear()
        if self._is_reading_paused and not self._transport.is_closing():
            self._is_reading_paused = False
            self._transport.resume_reading()
        return piece

    def _next_event(self) -> asyncio.Future[None]:
        """Return a future that the next `_wake` completes. Only one task waits on a connection."""
        self._wakeup = asyncio.get_running_loop().create_future()
        return self._wakeup

    def _wake(self) -> None:
        """Resume any task that awaits `_next_event`, so that it checks the connection's state again."""
        if self._wakeup and not self._wakeup.done():
            self._wakeup.set_result(None)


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
