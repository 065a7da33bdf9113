"""A small HTTP/1.1 client, for requests to engines. `connection_pool` opens its connections.

It is an `asyncio.Protocol`, so a streamed chunk can go from the engine's socket to the client's in one
callback, without waking a task.
"""

import asyncio
import os
import socket
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from enum import Enum, auto
from typing import NamedTuple, cast

import httptools

_WRITE_SLICE_BYTES = 256 * 1024
_MAX_UNREAD_BYTES = 64 * 1024
_MAX_DECOMPRESSED_BYTES = 256 * 1024
# With this window size, zlib reads both gzip and the zlib format, which HTTP calls deflate.
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32
_COMPRESSIONS = (b"gzip", b"x-gzip", b"deflate")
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


class CloseCause(Enum):
    """What an engine did that made the gateway close its connection."""

    INVALID_RESPONSE = auto()
    SILENCE = auto()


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
        # Set whenever bytes arrive. The `SilenceDetector` clears it.
        self.has_new_bytes = False
        # Why the gateway has closed the connection, if the engine is to blame.
        self.close_cause: CloseCause | None = None

        self._socket_state = _KEEP_ALIVE
        self._request_state = _SENDING
        self._response_state = _AWAITING_HEADERS
        self._chunk_state = _INSIDE_CHUNK
        # Flow control, in each direction.
        self._is_writing_paused = False
        self._is_reading_paused = False

        self._unread: list[bytes] = []
        self._bytes_without_body = 0
        # Set for a compressed body. `_unread` then holds compressed bytes.
        self._decompressor: zlib._Decompress | None = None
        # Whether compressed data has begun and not ended. An empty body has none, whatever its headers say.
        self._is_inside_compressed_data = False
        self.on_body = self._unread.append  # As the parser's callback, this costs no Python frame.
        self._parser = httptools.HttpResponseParser(self)
        # RFC 9112 allows spaces between a chunk's size and its extension.
        self._parser.set_dangerous_leniencies(lenient_spaces_after_chunk_size=True)
        self._sink: BodySink | None = None
        self._sink_error: Exception | None = None
        self._wakeup: asyncio.Future[None] | None = None

    @property
    def is_closed(self) -> bool:
        return self._socket_state is _CLOSED

    @property
    def has_unread_body(self) -> bool:
        """Whether a part of the body has arrived and waits to be read."""
        return bool(self._unread)

    @property
    def has_received_nothing(self) -> bool:
        """Whether no byte of a response to the current request has arrived."""
        return not (self.status or self._bytes_without_body)

    @property
    def body_length(self) -> int | None:
        """How many bytes `read` gives for the whole body, or None if the headers do not tell."""
        length = self.headers.get(b"content-length")
        return int(length) if length and not self._decompressor else None

    @property
    def is_fully_read(self) -> bool:
        """Whether the response is complete, and all of its body has been read."""
        return self._response_state is _COMPLETE and not self._unread and not self._is_inside_compressed_data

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
            # A write wakes the engine and empties the processor's caches. So the requests that are ready in
            # this turn of the event loop are all prepared first, and written in the next turn.
            asyncio.get_running_loop().call_soon(self._write_request, b"".join([head, *body_pieces]))
            return

        # A large body goes in slices, so that the write buffer holds no second copy outside the budget.
        self._transport.write(head)
        for piece in body_pieces:
            for start in range(0, len(piece), _WRITE_SLICE_BYTES):
                if not await self._wait_until_writable():
                    return
                self._transport.write(bytes(piece[start : start + _WRITE_SLICE_BYTES]))
                await asyncio.sleep(0)  # An engine that reads fast never fills the write buffer.
        self._request_state = _SENT

    async def read(self) -> bytes:
        """Return the unread part of the response's body, waiting for some if there is none.

        Returns b"" at the end of the body. Raises BrokenResponseError if the connection closes before that.
        A compressed body is decompressed.
        """
        while True:
            if self._decompressor:
                if piece := self._decompress(self._decompressor):
                    return piece
                if self._unread:
                    continue
            elif self._unread:
                return self._take_unread()
            if self.is_fully_read:
                return b""
            if self._socket_state is _CLOSED or self._response_state is _COMPLETE:
                raise BrokenResponseError
            await self._next_event()

    async def pipe_body(self, sink: BodySink) -> None:
        """Give `sink` each piece of the body as it arrives, until the body ends or the sink returns False.

        Raises what the sink raises, and BrokenResponseError if the body breaks off.
        """
        if self._decompressor:
            while piece := await self.read():
                if not sink(piece):
                    break
                await asyncio.sleep(0)  # One read may expand a thousandfold, and must not hold up the loop.
            return
        if self._unread and not sink(self._take_unread()):
            return
        self._sink = sink
        self._sink_error = None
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

    def close(self, cause: CloseCause | None = None) -> None:
        """Drop the connection at once, which makes an engine stop working on the request."""
        self.close_cause = self.close_cause or cause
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
        self.has_new_bytes = True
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
            self.close(CloseCause.INVALID_RESPONSE)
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
        transfer_coding = self.headers.get(b"transfer-encoding", b"identity").lower()
        has_framing = b"content-length" in self.headers or transfer_coding != b"identity"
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
        """Record a header. The parser gives trailers in the same way, and those are dropped."""
        if not self.status:
            self.headers[name.lower()] = value.rstrip(b" \t")

    def on_headers_complete(self) -> None:
        """Record the response's status, and prepare to decompress its body if need be."""
        status = self._parser.get_status_code()
        if status < 200:
            self.headers = {}  # An interim response. The real one follows.
            return
        encoding = self.headers.get(b"content-encoding")
        if encoding and encoding.strip().lower() in _COMPRESSIONS:  # Requests ask for none, but not all obey.
            self._decompressor = zlib.decompressobj(_GZIP_OR_ZLIB)
            del self.headers[b"content-encoding"]
        self.status = status
        self._response_state = _RECEIVING_BODY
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
            # This is known only now, because the parser obeys `Connection: close` in a trailer too.
            if self._socket_state is _KEEP_ALIVE and not self._parser.should_keep_alive():
                self._socket_state = _LAST_RESPONSE
            self._wake()

    # Helpers

    def _reset_for_request(self) -> None:
        self.status = 0
        self.headers = {}
        self.idle_since = None
        self.fast_path = None
        self.has_new_bytes = False
        self._decompressor = None
        self._request_state = _SENDING
        self._response_state = _AWAITING_HEADERS
        self._chunk_state = _INSIDE_CHUNK
        self._bytes_without_body = 0

    def _write_request(self, request: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(request)
            self._request_state = _SENT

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
            self.close(CloseCause.INVALID_RESPONSE)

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

    def _decompress(self, decompressor: "zlib._Decompress") -> bytes:
        """Return the next part of a compressed body, of limited size, or b"" if it needs more input."""
        # The socket is read again only once the bytes taken from it have all been used.
        compressed = decompressor.unconsumed_tail or self._take_unread()
        if compressed:
            self._is_inside_compressed_data = True
        try:
            piece = decompressor.decompress(compressed, _MAX_DECOMPRESSED_BYTES)
        except zlib.error:
            self.close(CloseCause.INVALID_RESPONSE)
            raise BrokenResponseError from None
        if decompressor.eof:
            self._is_inside_compressed_data = False
            self._decompressor = zlib.decompressobj(_GZIP_OR_ZLIB)  # Another gzip member may follow.
            if decompressor.unused_data:
                self._unread.insert(0, decompressor.unused_data)
        return piece

    def _next_event(self) -> asyncio.Future[None]:
        """Return a future that the next `_wake` completes. Only one task waits on a connection."""
        self._wakeup = asyncio.get_running_loop().create_future()
        return self._wakeup

    def _wake(self) -> None:
        """Resume any task that awaits `_next_event`, so that it checks the connection's state again."""
        if self._wakeup and not self._wakeup.done():
            self._wakeup.set_result(None)
